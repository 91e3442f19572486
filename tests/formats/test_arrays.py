import gc
import json
import os
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from holdall import HoldallError, InputError, SpillError
from holdall.io.arrays import open_arrays, save_arrays

RNG = np.random.default_rng(0)
ARRAYS = {
    "images": RNG.normal(size=(9, 3, 4, 5)).astype("f4"),
    "labels": RNG.integers(0, 9, 9),
    "mask": RNG.random((9, 7)) < 0.5,
    "half": RNG.normal(size=(9, 2)).astype("f2"),
    "none": np.zeros((9, 0), "i4"),
    "scalar": np.array(2.5),
}
WRITERS = {
    "stored": lambda file, arrays: np.savez(file, **arrays),
    "compressed": lambda file, arrays: np.savez_compressed(file, **arrays),
    "safetensors": lambda file, arrays: file.write(safetensors.numpy.save(arrays)),
    "fortran": lambda file, arrays: np.savez(file, **{k: np.array(v, order="F") for k, v in arrays.items()}),
    "fortran-compressed": lambda file, arrays: np.savez_compressed(
        file, **{k: np.array(v, order="F") for k, v in arrays.items()}
    ),
    "big-endian": lambda file, arrays: np.savez(
        file, **{k: v.astype(v.dtype.newbyteorder(">")) for k, v in arrays.items()}
    ),
}


def written(tmp_path, kind, arrays):
    with open(tmp_path / "data", "wb") as file:
        WRITERS[kind](file, arrays)
    return tmp_path / "data"


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert actual.flags.c_contiguous


@pytest.mark.parametrize("kind", WRITERS)
def test_reads_whole_arrays_and_rows_by_content(tmp_path, kind):
    sources = open_arrays(written(tmp_path, kind, ARRAYS), tmp_path)
    gc.collect()
    assert sources.keys() == ARRAYS.keys()
    for name, array in ARRAYS.items():
        assert (sources[name].dtype, sources[name].shape) == (array.dtype, array.shape)
        same(sources[name].read(), array)
        for rows in ([8, 0, 0, 3], []) if array.ndim else ():
            same(sources[name].rows(rows), array[rows])
    assert os.listdir(tmp_path) == ["data"]


def test_a_npy_file_has_one_unnamed_array(tmp_path):
    np.save(tmp_path / "x.npy", ARRAYS["images"])
    ((name, source),) = open_arrays(tmp_path / "x.npy").items()
    assert name == ""
    same(source.rows(np.array([4, 2])), ARRAYS["images"][[4, 2]])
    for rows in ([9], [-1]):
        with pytest.raises(InputError, match="lacks the rows"):
            source.rows(rows)


def test_bfloat16_is_widened(tmp_path):
    numbers = np.array([[1.5, -2.0], [0.25, 3e38]], "f4")
    halves = (numbers.view("u4") >> 16).astype("u2")
    header = json.dumps({"x": {"dtype": "BF16", "shape": [2, 2], "data_offsets": [0, 8]}}).encode()
    (tmp_path / "x").write_bytes(len(header).to_bytes(8, "little") + header + halves.tobytes())
    same(open_arrays(tmp_path / "x")["x"].rows([1]), (numbers.view("u4") & 0xFFFF0000).view("f4")[[1]])


@pytest.mark.parametrize("kind", ["stored", "compressed", "safetensors", "fortran"])
def test_rows_hold_little_of_a_large_file(tmp_path, kind):
    large = np.arange(6000, dtype="f4")[:, None] + np.zeros(1500, "f4")
    path = written(tmp_path, kind, {"x": large})
    tracemalloc.start()
    rows = open_arrays(path, tmp_path)["x"].rows([5999, 17])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    same(rows, large[[5999, 17]])
    assert peak < large.nbytes / 5


def test_unpacking_names_a_folder_that_it_cannot_use(tmp_path):
    source = open_arrays(written(tmp_path, "compressed", ARRAYS), tmp_path / "absent")["images"]
    with pytest.raises(SpillError, match="absent"):
        source.rows([0])


def test_wrong_files_are_named(tmp_path):
    np.savez(tmp_path / "ragged.npz", ids=np.array([[1], [2, 3]], object))
    (tmp_path / "pickle").write_bytes(pickle.dumps(ARRAYS))
    (tmp_path / "empty").touch()
    with zipfile.ZipFile(tmp_path / "torch.pt", "w") as archive:
        archive.writestr("data.pkl", b"")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "page").write_text("<html><body>Sign in")
    (tmp_path / "header").write_bytes(b"\x93NUMPY\x02\x00\xff\xff\xff\xff{")
    with zipfile.ZipFile(tmp_path / "bzip", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", b"")
    for name, problem in {
        "ragged.npz": "never unpickled",
        "pickle": "no .npz.*a pickle",
        "empty": "empty",
        "torch.pt": "no NumPy arrays.*PyTorch checkpoint",
        "pointer": "git lfs pull",
        "page": "a web page",
        "header": "claims 4294967295 bytes",
        "bzip": "savez_compressed",
        "absent": "No such file",
        ".": "folder",
    }.items():
        with pytest.raises(InputError, match=problem):
            open_arrays(tmp_path / name)


@pytest.mark.parametrize("kind", ["stored", "compressed", "safetensors"])
def test_damage_gives_one_line_or_goes_unnoticed(tmp_path, kind):
    path = written(tmp_path, kind, {"labels": ARRAYS["labels"], "mask": ARRAYS["mask"]})
    whole, rng = path.read_bytes(), np.random.default_rng(1)
    for cut in range(0, len(whole), 7):
        path.write_bytes(whole[:cut])
        with pytest.raises(InputError):
            open_arrays(path)
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256)
        path.write_bytes(damaged)
        try:
            for source in open_arrays(path, tmp_path).values():
                assert source.read().shape == source.shape
        except InputError as error:
            assert "\n" not in str(error)


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_that_is_written_to_while_in_use_is_refused(tmp_path, kind):
    os.utime(written(tmp_path, kind, ARRAYS), (0, 0))
    source = open_arrays(tmp_path / "data", tmp_path)["images"]
    written(tmp_path, kind, {**ARRAYS, "images": -ARRAYS["images"]})
    for read in (source.read, lambda: source.rows([0])):
        with pytest.raises(HoldallError, match="while in use"):
            read()


@pytest.mark.parametrize(("descr", "shape"), [("(2,)f4", (0,)), ("|S0", (2**40,)), ("<f4", (0, 2**62))])
def test_a_header_that_fits_no_array_is_refused(tmp_path, descr, shape):
    with open(tmp_path / "x.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": descr, "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match="damaged"):
        open_arrays(tmp_path / "x.npy")


def test_saved_files_are_read_by_the_usual_libraries(tmp_path):
    arrays = {**ARRAYS, "strided": ARRAYS["images"].transpose(2, 0, 3, 1)[::2]}
    for name, load in {"x.npz": np.load, "x.out": np.load, "x.safetensors": safetensors.numpy.load_file}.items():
        save_arrays(tmp_path / name, arrays)
        loaded = dict(load(tmp_path / name))
        assert loaded.keys() == arrays.keys()
        for key, array in arrays.items():
            same(loaded[key], array)
    save_arrays(tmp_path / "x.npy", {"y": arrays["strided"]})
    same(np.load(tmp_path / "x.npy"), arrays["strided"])
    with pytest.raises(InputError, match="one array"):
        save_arrays(tmp_path / "y.npy", arrays)


@pytest.mark.parametrize("name", ["x.npz", "x.npy", "x.safetensors"])
def test_saving_makes_no_second_copy(tmp_path, name):
    large = np.ones((2000, 3000), "f4")
    for array in (large, large.T):
        tracemalloc.start()
        save_arrays(tmp_path / name, {"x": array})
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < large.nbytes / 5


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("dtype", "shape"), [("<f4", (40_000, 3)), (">i2", (700, 50, 7)), ("u1", (9, 70_000))])
def test_rows_in_any_order_and_number_are_numpys(tmp_path, dtype, shape, order):
    rng = np.random.default_rng(0)
    array = np.asarray(rng.integers(200, size=shape), dtype, order=order)
    np.save(tmp_path / "x.npy", array)
    source = open_arrays(tmp_path / "x.npy", tmp_path)[""]
    for count in (0, 1, 5, 2 * len(array)):
        rows = rng.integers(len(array), size=count)
        np.testing.assert_array_equal(source.rows(rows.tolist()), array[rows])
