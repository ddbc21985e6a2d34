"""Headers that lie: each is refused with little memory, in a short message of plain text."""

import json
import os
import struct
import tracemalloc

import pytest
import safetensors

import xnpy

NASTY = "\x1b[2J\r\n\x9b\u202e" + "x" * 50_000
BYTE = {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}
STRING, ARRAY = 8, 9


def safetensors_file(described, data=b"\1"):
    text = json.dumps(described).encode()
    return struct.pack("<Q", len(text)) + text + data


def string(text):
    return struct.pack("<Q", len(text.encode())) + text.encode()


def gguf_start(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def gguf_value(layout, *fields, key="key"):
    return gguf_start(keys=1) + string(key) + struct.pack(f"<{layout}", *fields)


def gguf_tensor(name, *shape, kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def refusal(path):
    with pytest.raises(xnpy.FileFormatError) as caught:
        xnpy.load(path)
    message = str(caught.value)
    assert message.isprintable() and len(message) < 1500
    return message


CLAIMS = {
    "header": (struct.pack("<Q", 100_000_001) + b'{"', "the limit is 100000000"),
    "header within the limit": (struct.pack("<Q", 99_000_000) + b"{}", "binary data"),
    "header of a terabyte": (struct.pack("<Q", 1 << 40) + b'{"', "4 GiB or more"),
    "index": (b"{" + b" " * 300, "the limit for an index"),
    "tensors": (gguf_start(tensors=2**20 + 1), "1048577 tensors"),
    "tensors within the limit": (gguf_start(tensors=2**20), "twice"),
    "keys": (gguf_start(keys=2**16 + 1), "65537 metadata keys"),
    "name": (gguf_start(keys=1) + struct.pack("<Q", 2**16 + 1), "bytes in a name"),
    "string": (gguf_value("IQ", STRING, 2**26 + 1), "bytes in a string"),
    "numbers": (gguf_value("IIQ", ARRAY, 6, 2**21 + 1), "items in an array"),
    "strings": (gguf_value("IIQ", ARRAY, STRING, 2**21 + 1), "items in an array"),
    "token": (gguf_value("IIQQ", ARRAY, STRING, 1, 2**20 + 1), "bytes in an array's string"),
    "nesting": (gguf_value("I" + "IQ" * 9, ARRAY, *[ARRAY, 1] * 9), "at depth 8"),
    "nested counts": (gguf_value("I" + "IQ" * 5, ARRAY, *[ARRAY, 2**21] * 5), "items in all its arrays"),
    "rank": (gguf_start(tensors=1) + string("w") + struct.pack("<I", 2**24), "rank 16777216"),
}


@pytest.mark.parametrize("claim", CLAIMS)
def test_a_large_claim_in_a_large_file_costs_little(tmp_path, claim):
    start, message = CLAIMS[claim]
    (path := tmp_path / "weights").write_bytes(start)
    os.truncate(path, 256 << 20)
    assert message in refusal(path)
    tracemalloc.start()
    try:
        refusal(path)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_the_largest_vocabularies_fit(tmp_path):
    arrays = {"tokens": 262_144, "merges": 600_000}
    values = (
        string(key) + struct.pack("<IIQ", ARRAY, STRING, length) + string("é ü") * length
        for key, length in arrays.items()
    )
    (tmp_path / "weights").write_bytes(gguf_start(keys=2) + b"".join(values))
    assert xnpy.load(tmp_path / "weights").metadata == {key: ["é ü"] * length for key, length in arrays.items()}


INVALID_SAFETENSORS = {
    "has type": {NASTY: BYTE | {"dtype": NASTY}},
    "damaged dtype": {NASTY: BYTE | {"dtype": [NASTY] * 9}},
    "lacks its dtype": {NASTY: [1]},
    "damaged shape [True]": {"w": BYTE | {"shape": [True]}},
    "damaged shape [-1, -1]": {"w": BYTE | {"shape": [-1, -1]}},
    "damaged shape [1000": {"w": BYTE | {"shape": [10**4000] * 8}},
    "data_offsets [0, 1, 1]": {"w": BYTE | {"data_offsets": [0, 1, 1]}},
    "rank 100000": {"w": BYTE | {"shape": [2**60] * 100_000}},
    "cannot be held": {NASTY: BYTE | {"shape": [2**60, 2**60]}},
    "does not fit F32": {NASTY: BYTE | {"dtype": "F32"}},
    "overlaps": {"a": BYTE, NASTY: BYTE},
    "follows a gap": {NASTY: BYTE | {"shape": [0], "data_offsets": [1, 1]}},
    "1 bytes follow": {},
    "metadata must map": {"w": BYTE, "__metadata__": {NASTY: [NASTY]}},
}


@pytest.mark.parametrize("fault", INVALID_SAFETENSORS)
def test_what_the_safetensors_library_refuses_is_refused(tmp_path, fault):
    (path := tmp_path / "weights").write_bytes(safetensors_file(INVALID_SAFETENSORS[fault]))
    with pytest.raises(safetensors.SafetensorError):
        safetensors.safe_open(path, "numpy")
    assert fault in refusal(path)


INVALID_GGUF = {
    "twice": gguf_start(2) + gguf_tensor(NASTY, 1) * 2,
    "has type 99": gguf_start(1) + gguf_tensor(NASTY, 1, kind=99),
    "no whole number of Q4_0": gguf_start(1) + gguf_tensor(NASTY, 31, kind=2),
    "cut off": gguf_start(1) + gguf_tensor(NASTY, 1000),
    "overlap": gguf_start(2) + gguf_tensor(NASTY, 2) + gguf_tensor("b", 2, offset=4),
    "alignment": gguf_value("I", STRING, key="general.alignment") + string(NASTY),
}


@pytest.mark.parametrize("fault", INVALID_GGUF)
def test_a_damaged_gguf_header_is_named(tmp_path, fault):
    (tmp_path / "weights").write_bytes(INVALID_GGUF[fault] + bytes(64))
    assert fault in refusal(tmp_path / "weights")


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"w": NASTY}, "does not exist"),
        ({"w": "a\0b"}, "does not exist"),
        ({"w": "../" + NASTY}, "outside its folder"),
        ({NASTY: "shard"}, "does not hold"),
        ({str(number): f"gone{number}" for number in range(1000)}, "gone0, which does not exist; nor do gone1, "),
        ({}, "needs a weight_map"),
    ],
    ids=range(6),
)
def test_a_damaged_index_is_named(tmp_path, weight_map, message):
    (tmp_path / "shard").write_bytes(safetensors_file({"w": BYTE}))
    (tmp_path / "index").write_text(json.dumps({"weight_map": weight_map}))
    assert message in refusal(tmp_path / "index")


@pytest.mark.skipif(os.name != "posix", reason="needs any character in a name, and a named pipe")
def test_odd_files_in_a_folder(tmp_path):
    os.mkfifo(tmp_path / "\x1b[1m.gguf")
    assert "\\x1b[1m.gguf' is a pipe" in refusal(tmp_path)
    (tmp_path / "\x1b[2m.gguf").touch()
    assert "several weight files" in refusal(tmp_path)
