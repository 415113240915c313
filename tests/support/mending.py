"""What `check` and `convert` make of other tools' checkpoints, and the sizes at which those are tried."""

from fp8_format.checkpoint.validation import open_checkpoint
from quantize.compat.engines import findings
from quantize.convert.rewrite import convert, portable_plan

WIDE = {"hidden_size": 256, "intermediate_size": 256}
RAGGED = {"hidden_size": 160, "intermediate_size": 173}
WEIGHT_ONLY = ("ct weight-only", "modelopt block")


def refusing(folder):
    return {
        engine for finding in findings(open_checkpoint(folder)) if finding.fatal for engine in finding.engines.split()
    }


def converted(folder):
    out = folder.with_name("converted")
    convert(portable_plan(open_checkpoint(folder))[0], out, False)
    return out


def assert_mended(folder):
    out = converted(folder)
    assert not refusing(out) and not open_checkpoint(out).warnings
    return out
