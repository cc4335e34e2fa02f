"""Files of `torch.save`, which are not read. A model hub's folder often has them beside its safetensors."""

import zipfile
from pathlib import Path

from resumer.errors import CheckpointError

_BEFORE_1_6 = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."  # PyTorch's magic number, pickled


def is_pytorchs(file: Path, head: bytes) -> bool:
    if not head.startswith(b"PK\x03\x04"):
        return head.startswith(_BEFORE_1_6)
    try:
        with zipfile.ZipFile(file) as archive:
            return any(name.endswith("/data.pkl") for name in archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):  # the npz reader will say what is wrong
        return False


def refusal(file: Path) -> CheckpointError:
    return CheckpointError(
        f"{file} was written by torch.save, whose files are not read\n"
        "Download the model's safetensors. Or write them where PyTorch is installed:\n"
        '  safetensors.torch.save_file(torch.load(FILE), "model.safetensors", {"format": "pt"})'
    )
