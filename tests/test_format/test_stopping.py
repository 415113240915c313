"""Ctrl-C, SIGTERM and a lost standard stream end a command promptly, in one line."""

import os
import re
import signal
import subprocess
import sys

import pytest

from conftest import ROOT
from quantize import quantize


def run_main(body, **streams):
    code = f"""
import os, signal, sys, threading, time
from fp8_format.process.command import Parser, run_command
signal.signal(signal.SIGINT, signal.default_int_handler)  # the tests may be a background job
def main():
{body}
run_command(main)
"""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    return subprocess.run([sys.executable, "-c", code], cwd=ROOT, text=True, timeout=120, **streams)


@pytest.mark.slow
def test_sigterm_ends_quantizing_in_one_line_and_it_resumes(tiny, tmp_path, caplog):
    result = run_main(f"""
    from fp8_format.checkpoint.shards import Shards
    from quantize import quantize
    write = Shards.write
    def stopping(self, name, *rest):
        if "1.mlp.down" in name:
            os.kill(os.getpid(), signal.SIGTERM)
        write(self, name, *rest)
    Shards.write = stopping
    quantize({str(tiny())!r}, {str(tmp_path / "out")!r})""")
    (line,) = result.stderr.splitlines()
    assert result.returncode == 143 and line.startswith(f"terminated: the work so far is in {next(tmp_path.iterdir())}")
    caplog.set_level("INFO")
    quantize(tiny(), tmp_path / "out")
    assert "resuming after layer" in caplog.text


STUBBORN = {
    "a thread is busy": "threading.Thread(target=time.sleep, args=[20]).start(); signal.raise_signal(2)",
    "it becomes another error": "try: signal.raise_signal(2)\n    finally: raise ImportError",
    "it is swallowed": "try: signal.raise_signal(2)\n    except BaseException: time.sleep(20)",
    "native code is running": "import hashlib; threading.Timer(0.1, os.kill, [os.getpid(), 2]).start()\n"
    "    hashlib.pbkdf2_hmac('sha256', b'', b'', 10**8)",
}


@pytest.mark.parametrize("case", STUBBORN)
def test_ctrl_c_is_prompt_whatever_a_library_is_doing(case):
    result = run_main(f"""
    sys.modules["fp8_format.process.stopping"].GRACE_SECONDS = 0.2
    signal.alarm(5)
    {STUBBORN[case]}""")
    assert (result.returncode, result.stderr) == (128 + signal.SIGINT, "interrupted\n")


def test_a_command_with_its_own_handler_is_left_to_drain():
    result = run_main("""
    sys.modules["fp8_format.process.stopping"].GRACE_SECONDS = 0
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGTERM)
    time.sleep(0.3)""")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture(params=["Broken pipe", "No space left on device"])
def lost(request):
    """A stream that cannot be written, and why."""
    if request.param == "Broken pipe":
        reader, writer = os.pipe()
        os.close(reader)
    else:
        writer = os.open("/dev/full", os.O_WRONLY)
    yield writer, request.param
    os.close(writer)


@pytest.mark.parametrize("body", ["print('a')", "print('a' * 10**6)", "Parser('a', '').parse_args(['--help'])"])
def test_a_closed_or_full_stdout_is_one_line(lost, body):
    result = run_main(f"    {body}", stdout=lost[0])
    assert result.returncode == 1 and re.fullmatch(
        f"error: (cannot write to standard output: )?{lost[1]}\n", result.stderr
    )


def test_a_lost_log_does_not_stop_the_work(lost):
    result = run_main(
        "    import logging; logging.getLogger('quantize').info('progress'); print('done')", stderr=lost[0]
    )
    assert (result.returncode, result.stdout) == (0, "done\n")


@pytest.mark.parametrize(
    "command", ["quantize", "quantize.convert", "quantize.check", "fp8kit evaluate", "fp8kit tune"]
)
def test_ctrl_c_during_a_commands_imports_is_one_line(command):
    code = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(lambda event, of: event == "import" and of[0] in ("numpy", "torch") and signal.raise_signal(2))
sys.argv = {command.split()!r}
runpy.run_module(sys.argv[0], run_name="__main__")
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True).stderr == b"interrupted\n"
