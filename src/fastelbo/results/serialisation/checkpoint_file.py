"""The file in which a fit keeps its checkpoint."""

from functools import cached_property
from pathlib import Path

from fastelbo.approximations.guides import Guide
from fastelbo.errors import ModelError
from fastelbo.fitting.checkpoint import CheckpointContents
from fastelbo.model import Density
from fastelbo.results.serialisation import archive, storage
from fastelbo.results.serialisation.identity import Identity, compute_identity, describe_identity_change


class CheckpointFile:
    """Has the container of a saved fit, and likewise identifies the model, its data and the guide."""

    def __init__(self, path: archive.FilePath, model: Density, guide: Guide | None) -> None:
        self._path, self._model, self._guide = Path(path), model, guide

    @cached_property
    def _identity(self) -> Identity:
        return compute_identity(self._model, self._guide)

    def read_contents(self) -> CheckpointContents | None:
        if not self._path.exists():
            return None
        header, arrays = archive.read_archive(self._path)
        if "checkpoint" not in header:
            raise ValueError("checkpoint= names a saved fit, and not a checkpoint. Read that with fe.load")
        with archive.translate_parse_errors(self._path):
            q = storage.read_family(header["q"], arrays) if "q" in header else None
        if cause := describe_identity_change(header, arrays, self._model, self._guide):
            raise ModelError(f"the checkpoint is of another fit: {cause}")
        return CheckpointContents(header, arrays, q)

    def write_contents(self, contents: CheckpointContents) -> None:
        header, arrays = (
            {**contents.header, **self._identity.header},
            {**contents.arrays, **self._identity.arrays},
        )
        if contents.q is not None:
            header["q"] = type(contents.q).__name__
            arrays |= {f"q/{name}": value for name, value in contents.q._to_arrays().items()}
        archive.write_archive(self._path, header, arrays)
