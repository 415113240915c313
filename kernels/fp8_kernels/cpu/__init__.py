"""The native CPU backend: a small C core, called through ctypes."""
