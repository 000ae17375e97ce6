"""Text that a model generates."""

import pytest
import torch

import sparse_circuits as sc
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


CHAT = [{"role": "user", "content": "Mary went to the store"}]


def test_generation_stops_where_transformers_does():
    hf, prompt = tiny.hf_model("llama"), tiny.ROWS[2][0]
    ids = torch.tensor([tiny.load().encode(prompt)])
    free = hf.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :].tolist()
    end = next(token for at, token in enumerate(free) if at > 1 and token not in free[:at])
    hf.generation_config.eos_token_id = [0, end]
    model = sc.load_model(hf, tokenizer=tiny.tokenizer())
    assert model.generate(prompt, 8) == model.tokenizer.decode(free[: free.index(end)])


def test_a_chat_is_exactly_the_tokens_of_its_template():
    model = tiny.chat_model()
    batch = model.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)
    assert batch["input_ids"][0] != model.bos
    for prompt in (CHAT, batch, batch["input_ids"]):
        assert model.prompt_ids(prompt) == batch["input_ids"]
        assert model.generate(prompt, 3) == model.generate(batch["input_ids"], 3)
        assert sc.run(model, prompt).tokens == model.labels(batch["input_ids"])
    begun = model.prompt_ids([*CHAT, {"role": "assistant", "content": "John"}])
    assert model.tokenizer.decode(begun).endswith("assistant: John")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (CHAT, {}, "no chat template"),
        ([{"role": "user"}], {}, "needs text"),
        ({"input_ids": [[0, 5]], "attention_mask": [[0, 1]]}, {}, "padded"),
        ([[1, 2], [3, 4]], {}, "one at a time"),
        ("The key", {"temperature": 1e-50}, "too low"),
    ],
)
def test_what_cannot_be_continued_is_refused(prompt, options, message):
    with pytest.raises(sc.InputError, match=message):
        tiny.load().generate(prompt, **options)
