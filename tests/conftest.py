import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.helpers import WORDS, Writer


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has a cache folder of its own, and is not under torchrun."""
    monkeypatch.setenv("EVENFEED_CACHE", str(tmp_path / "evenfeed-cache"))
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "evenfeed-cache"


@pytest.fixture
def write(tmp_path):
    return Writer(tmp_path)


@pytest.fixture
def tokenizer():
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(WORDS[:4])
    return tokenizer
