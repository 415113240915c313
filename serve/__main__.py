from fp8_format.process.command import launch

launch("serve")
