import pytest

from tests.published.stand_ins import write_speaker_encoder


@pytest.fixture(scope="session")
def speaker_checkpoint(tmp_path_factory):
    path = write_speaker_encoder(tmp_path_factory.mktemp("speaker") / "wavlm_large_finetune.pth")
    yield path
    path.unlink()  # 1.3 GB
