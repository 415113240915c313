"""The Triton backend. Importing any module here imports Triton."""
