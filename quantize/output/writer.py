"""Fills a plan's list of tensors, and lets the reader judge the result before it is published."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor

from fp8_format.checkpoint.plan import Plan
from fp8_format.checkpoint.reader import read_finite, read_matrix
from fp8_format.checkpoint.shards import Shards
from fp8_format.checkpoint.validation import FORMAT_VERSION, Checkpoint
from fp8_format.files.source import CARD, open_source
from fp8_format.files.text_files import write_json
from fp8_format.models.inventory import Matrix

from . import companions, edits, staging
from .privacy import public_json

_COPY_BYTES = 32 << 20  # an embedding can be gigabytes, so it passes through in pieces


class Writer:
    def __init__(self, plan: Plan, folder: Path) -> None:
        self.plan = plan
        self.folder = folder
        self.shards = Shards(folder, plan.tensors)
        self.manifest: dict[str, object] = {}  # how the checkpoint was made
        self.card: bytes | None = None
        self.record = folder / staging.RECORD
        self.record.parent.mkdir(exist_ok=True)
        # Whatever else an interrupted run left may be out of date, and its record is void without its shards.
        kept = [*self.shards.paths, self.record] if self.shards.reopened else self.shards.paths
        for path in list(folder.rglob("*")):
            if path not in kept and not path.is_dir():
                path.unlink()

    def write_projection(self, projection: Matrix, codes: Tensor, scale: Tensor) -> None:
        """`codes` are [out, in], and `scale` is the scheme's grid."""
        self.shards.write(f"{projection.name}.weight", codes.T if projection.transposed else codes)
        self.shards.write(f"{projection.name}.{self.plan.scale_suffix}", scale)

    def write_input_scale(self, projections: Iterable[Matrix], scale: Tensor) -> None:
        for projection in projections:
            written = scale.new_tensor(self.plan.input_scale(projection, scale.item()))
            self.shards.write(f"{projection.name}.input_scale", written)

    def write_kv_scales(self, attention: str, k: Tensor, v: Tensor) -> None:
        self.shards.write(self.plan.kv_scale_name(attention, "k"), k)
        self.shards.write(self.plan.kv_scale_name(attention, "v"), v)

    def narrow(self, plan: Plan) -> None:
        """After `finish`, changes to a plan that quantizes less. What it still quantizes is copied as written."""
        earlier, self.plan = self.plan, plan
        if plan.tensors == earlier.tensors:
            return
        self.record.unlink(missing_ok=True)  # it describes the earlier shards
        with tempfile.TemporaryDirectory(dir=self.record.parent) as aside:
            written = self.shards.move(Path(aside))
            self.shards = Shards(self.folder, plan.tensors)
            vectors = [name for name, entry in earlier.copied.items() if len(entry.shape) < 2]  # some may have changed
            for name in (*plan.computed, *vectors):
                self.shards.write(name, written[name].tensor())

    def finish(self) -> Checkpoint:
        """Completes the tensors and the config, and opens them as a reader would. The config may change again."""
        self._pass_through()
        assert not any(self.shards.unwritten.values()), "the plan lists tensors that were never written"
        config = self.plan.config()
        ours = {"quantization_config": config.pop("quantization_config")}  # its patterns can look like paths
        write_json(self.folder / "config.json", public_json(config) | ours)
        written = Checkpoint(open_source(self.folder))
        assert not written.warnings, f"the reader disagrees with the writer: {written.warnings}"
        return written

    def _pass_through(self) -> None:
        """Write whatever is not quantized and has not been written in a changed form."""
        for name, entry in self.plan.copied.items():
            if not self.shards.unwritten[name]:
                continue
            if len(entry.shape) < 2:
                self.shards.write(name, read_finite(entry))
                continue
            step = max(_COPY_BYTES * entry.shape[0] // entry.nbytes, 1)
            for start in range(0, entry.shape[0], step):
                self.shards.write(name, read_finite(entry.rows(start, start + step)), start)
        for projection in self.plan.dequantized:
            if not self.shards.unwritten[f"{projection.name}.weight"]:
                continue
            matrix = read_matrix(self.plan.checkpoint, projection)
            self.shards.write(f"{projection.name}.weight", matrix.T if projection.transposed else matrix)


@contextlib.contextmanager
def write_checkpoint(plan: Plan, out: Path, overwrite: bool, key: str) -> Iterator[Writer]:
    """The body writes the quantized tensors. `key` is 16 hex digits that identify the work."""
    source = plan.checkpoint.source
    staging.check_destination(out, source, overwrite)
    files = companions.needed_files(source)
    with staging.staged(out, key, plan.nbytes + sum(path.stat().st_size for path in files.values())) as folder:
        writer = Writer(plan, folder)
        yield writer
        if writer.card:
            (folder / CARD).write_bytes(writer.card)
        for path in [*folder.iterdir()]:  # the card, the recipe and the report
            if path.is_file() and path not in writer.shards.paths and path.name != "config.json":
                companions.make_public(path)
        for name, path in files.items():
            companions.copy(path, folder / name)
        writer.finish()
        written = edits.digests(folder)
        staging.sync(folder)  # now, so that little time passes between the last look at `out` and the swap
        staging.check_destination(out, source, overwrite)  # hours may have passed
        edits.save_edits(out, folder, written, copied=files)
        origin = {
            "format_version": FORMAT_VERSION,
            "source": companions.public_name(source),
            "source_key": staging.source_key(source),
            "revision": source.revision,
        }
        edits.write_manifest(folder, public_json(origin | writer.manifest), written)
        staging.publish(folder, out)
