"""What a row may read."""

import pytest

from tests.support.asking import photo
from tests.support.jobs import look, outcomes
from tests.support.media_files import image_file

CAT = image_file(photo("cat", (60, 40)))
REFUSED = "it is not below the input's folder, nor under --allowed-local-media-path"


@pytest.fixture
def refused(batch, gcs, tmp_path):
    """Runs a row for each source, from an input in a folder or a bucket. Every row that is not refused is answered."""
    for name in ("job/in/a.png", "job2/a.png", "more/a.png", "a.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(CAT)
        gcs.put(name, CAT)

    def run(sources, *more, in_bucket=False):
        rows = "\n".join(look(source, source) for source in sources).encode()
        (local := tmp_path / "job/in.jsonl").write_bytes(rows)
        (output := tmp_path / "out").unlink(missing_ok=True)
        assert batch(gcs.put("job/in.jsonl", rows) if in_bucket else local, output, *more)[0] == 0
        errors = {name: each for name, each in outcomes(output.read_bytes()).items() if isinstance(each, dict)}
        assert all(REFUSED in error["message"] for error in errors.values()), errors
        return set(errors)

    return run


def test_a_row_reads_only_below_its_inputs_folder(refused, tmp_path):
    for link, target in {"near.png": "in/a.png", "far.png": "../a.png", "away": "../job2"}.items():
        (tmp_path / "job" / link).symlink_to(target)
    inside = {"in/a.png", "in/../in/a.png", "near.png", f"{tmp_path}/job/in/a.png", f"file://{tmp_path}/job/in/a.png"}
    more = {"../more/a.png", f"{tmp_path}/more/a.png"}
    outside = {"../a.png", "../none.png", "../job2/a.png", "far.png", "away/a.png", "away/../a.png"}
    outside |= {f"{tmp_path}/a.png", f"file://{tmp_path}/job/%2e%2e/a.png", "gs://bucket/job/in/a.png"}
    assert refused(inside | more | outside) == more | outside
    assert refused(inside | more | outside, f"--allowed-local-media-path={tmp_path}/more") == outside


def test_a_row_reads_only_below_its_inputs_prefix(refused, tmp_path):
    inside = {"in/a.png", "././in/a.png", "in/../in/a.png", "gs://bucket/job/in/a.png"}
    more = {"../more/a.png", "gs://bucket/more/a.png"}
    outside = {"../a.png", "gs://bucket/job2/a.png", "gs://bucket/job/../a.png", "gs://bucket/more2/a.png"}
    outside |= {"../../other/job/a.png", f"{tmp_path}/job/in/a.png"}
    assert refused(inside | more | outside, in_bucket=True) == more | outside
    assert refused(inside | more | outside, "--allowed-local-media-path=gs://bucket/more/", in_bucket=True) == outside


def test_a_link_leads_out_of_no_folder_of_media(batch, tmp_path):
    (folder := tmp_path / "job").mkdir()
    (tmp_path / "a.png").write_bytes(CAT)
    for link, target in {"far.png": "../a.png", "loop": "loop", "looped.png": "loop/../far.png"}.items():
        (folder / link).symlink_to(target)
    assert "0 answered, 2 failed" in batch(folder, tmp_path / "out", "--prompt=What?", "--max-tokens=6")[1]
    assert REFUSED in outcomes((tmp_path / "out").read_bytes())["far.png"]["message"]
