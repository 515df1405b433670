import json
import shutil

import pytest

from smidgen.errors import ConfigError
from smidgen.quantize.text import Texts

BOS, EOS = 254, 255


def test_json_lines_are_documents_and_messages_go_through_the_chat_template(original, tmp_path):
    records = {"text": "one"}, {"messages": [{"role": "user", "content": "two"}]}
    (tmp_path / "text").write_text("\n".join(map(json.dumps, records)))
    assert Texts(original, 64, 256).evaluation(tmp_path / "text") == [[*b"one", EOS, BOS, *b"user: two", EOS, EOS]]

    (shutil.copytree(original, tmp_path / "base") / "chat_template.jinja").unlink()
    with pytest.raises(ConfigError, match='line 2: "messages" need a chat template'):
        Texts(tmp_path / "base", 64, 256).evaluation(tmp_path / "text")


def test_samples_are_spread_over_the_file_and_its_end_is_held_out(original, tmp_path, words):
    text = words(64 * 100)
    (tmp_path / "text").write_text(text)
    calibration, held_out = Texts(original, 64, 256).calibration(tmp_path / "text", 4, hold_out=True)
    assert [text.index(bytes(sample).decode()) // 64 for sample in calibration] == [0, 17, 34, 51]
    assert b"".join(map(bytes, held_out)).decode() == text[-64 * 32 :]


def test_each_sample_begins_with_bos_if_the_model_expects_it(original, tmp_path):
    from tokenizers import Tokenizer, processors

    path = str(shutil.copytree(original, tmp_path / "model") / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.save(path)
    (tmp_path / "text").write_text("abcde")
    assert Texts(tmp_path / "model", 4, 256).evaluation(tmp_path / "text") == [[BOS, *b"abc"], [BOS, *b"de"]]
    assert Texts(tmp_path / "model", 64, 256).openings(2)[1] == [BOS, *b"user: "]


def test_a_token_beyond_the_models_vocabulary_is_never_used(original, tmp_path):
    texts = Texts(original, 64, vocab_size=ord("z"))
    assert max(opening[-1] for opening in texts.openings(100)) < ord("z")
    (tmp_path / "text").write_text("lazy")
    with pytest.raises(ConfigError, match="has 'z', a token that the model lacks"):
        texts.evaluation(tmp_path / "text")
