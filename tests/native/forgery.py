"""Edits an exported file, and then makes its hashes right again, as docs/model-file.md defines them."""

import hashlib
import json

import numpy as np

from intattn.runtime.tables.versions import canonical_json

DTYPES = {"I64": np.int64, "I32": np.int32, "I8": np.int8, "U8": np.uint8}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Forgery:
    def __init__(self, path):
        whole = path.read_bytes()
        start = 8 + int.from_bytes(whole[:8], "little")
        self.table, self.data = json.loads(whole[8:start]), bytearray(whole[start:])
        self.fields = json.loads(self.table.pop("__metadata__")["intattn"])
        self.config = self.fields["config"]
        self.tensors = {
            name: np.frombuffer(memoryview(self.data)[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
            for name, entry in self.table.items()
        }

    def with_digests(self):
        hashes = {name: sha256(tensor) for name, tensor in self.tensors.items() if name in self.table}
        derived = {name: hashes.pop(name) for name in list(hashes) if name.startswith("derived.")}
        digest = sha256(canonical_json({"arithmetic": 1, "config": self.config, "tensors": hashes}).encode())
        named = digest
        if "precision" in self.fields:
            covered = {"precision": self.fields["precision"], "text_amendments": self.fields.get("text_amendments", {})}
            named = sha256(canonical_json({"model": digest} | covered).encode())
        export = sha256(canonical_json({"model": named, "tensors": derived}).encode())
        self.fields |= {"digest": digest, "export": export}
        return self.with_checksum()

    def with_checksum(self):
        def header(checksum):
            metadata = {"intattn": canonical_json(self.fields | {"checksum": checksum})}
            text = canonical_json({"__metadata__": metadata} | self.table)
            text += " " * (-len(text) % 8)
            return len(text).to_bytes(8, "little") + text.encode()

        return header(sha256(header("0" * 64))) + self.data
