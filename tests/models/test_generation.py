"""Text that a model generates."""

import pytest

import tiny


@pytest.mark.parametrize(("family", "gate"), [("gpt2", "budget"), ("gemma3_text", None)])
def test_generate_follows_the_logits(family, gate):
    model, prompt = tiny.load(family, gate), tiny.ROWS[2][0]
    ids = model.encode(prompt)
    for _ in range(9):
        ids.append(int(model.logits(ids)[0, -1, : model.vocab].argmax()))
    assert prompt + model.generate(prompt, tokens=9) == model.tokenizer.decode(ids[1:])
    first, again, other = (model.generate(prompt, 9, 1.0, seed) for seed in (0, 0, 1))
    assert first == again != other
