"""archive_distances.py FOLDER OTHER...: how far the others' GAN weights are from the first's."""

import io
import pickle
import sys
import zipfile

import torch


class Module:
    def tensors(self, prefix=""):
        for name, value in vars(self).items():
            if isinstance(value, Module):
                yield from value.tensors(f"{prefix}{name}.")
            elif isinstance(value, torch.Tensor):
                yield prefix + name, value.detach()


class Archive(pickle.Unpickler):
    """Reads what `torch::save` wrote, since torch 2.16 has no `torch.jit.load`."""

    def __init__(self, path):
        with zipfile.ZipFile(path) as files:
            self.records = {name.partition("/")[2]: files.read(name) for name in files.namelist()}
        super().__init__(io.BytesIO(self.records["data.pkl"]))

    def find_class(self, module, name):
        if module.startswith("__torch__"):
            return Module
        if name == "_rebuild_tensor_v2":
            return lambda flat, offset, shape, strides, *_: flat.as_strided(shape, strides, offset)
        if name.endswith("Storage"):
            return getattr(torch, name.removesuffix("Storage").lower())
        return super().find_class(module, name)

    def persistent_load(self, identity):
        _, dtype, key, *_ = identity
        return torch.frombuffer(bytearray(self.records[f"data/{key}"]), dtype=dtype)


for name in ["generator.pt", "discriminator.pt", "average.pt"]:
    first, *others = (dict(Archive(f"{folder}/{name}").load().tensors()) for folder in sys.argv[1:])
    assert all(other.keys() == first.keys() for other in others)
    print(*(max(float((first[k] - other[k]).abs().max()) for k in first) for other in others))
