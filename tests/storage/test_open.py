"""`Folder.open`, on every kind of folder."""

import io

import pytest

from precompile.storage import Denied, HeldFolder, open_folder, pin_folder

DATA = bytes(range(256)) * 4


@pytest.fixture(params=["local", "held", "bucket", "pinned"])
def folder(request, tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    (tmp_path / "empty").touch()
    if request.param == "local":
        return open_folder(str(tmp_path))
    if request.param == "held":
        return HeldFolder(str(tmp_path))
    location = request.getfixturevalue("gcs").put_folder("folder", tmp_path)
    return pin_folder(location) if request.param == "pinned" else open_folder(location)


def test_open_files_read_and_seek_independently(folder):
    with folder.open("file", 256) as file, folder.open("file", 256) as other:
        assert file.peek(2).startswith(DATA[:2])
        assert file.read(300) == DATA[:300]
        other.seek(-10, io.SEEK_END)
        assert other.read(50) == DATA[-10:]
        assert file.read() == DATA[300:]
        file.seek(5)
        assert file.read(3) == DATA[5:8]
    with folder.open("empty") as file:
        assert file.read() == b""
    with pytest.raises(FileNotFoundError):
        folder.open("missing")


def test_a_held_file_opens_after_another_has_taken_its_name(tmp_path):
    folder = HeldFolder(str(tmp_path))
    folder.write("file", DATA)
    folder.hold("file")
    folder.write("file", b"new")
    with folder.open("file") as file:
        assert file.read() == DATA


def test_a_held_file_that_is_overwritten_while_open_is_an_error(tmp_path):
    (tmp_path / "file").write_bytes(DATA)
    with HeldFolder(str(tmp_path)).open("file") as file:
        (tmp_path / "file").write_bytes(b"new")
        with pytest.raises(OSError, match="written to since it was opened"):
            file.read()


def test_a_pinned_object_that_was_replaced_does_not_open(gcs):
    gcs.put("folder/file", DATA)
    folder = pin_folder("gs://bucket/folder")
    gcs.put("folder/file", b"new")
    with pytest.raises(OSError, match="replaced or deleted"):
        folder.open("file")


@pytest.mark.parametrize("make_folder", [open_folder, pin_folder])
def test_an_open_object_never_mixes_two_generations(make_folder, gcs):
    gcs.put("folder/file", DATA)
    with make_folder("gs://bucket/folder").open("file", 256) as file:
        assert file.read(10) == DATA[:10]
        gcs.put("folder/file", DATA[::-1])
        with pytest.raises(OSError, match="replaced or deleted"):
            file.read()


def test_a_denial_in_the_middle_of_a_file_has_its_usual_error(gcs):
    gcs.put("folder/file", DATA)
    with open_folder("gs://bucket/folder").open("file", 256) as file:
        gcs.refuse = lambda *_: 403
        with pytest.raises(Denied, match="access is denied"):
            file.read()
