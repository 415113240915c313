from fp8_format.command import launch

launch("serve")
