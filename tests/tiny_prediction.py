"""Gemma 4's assistant, and a block for multi-token prediction, which transformers neither saves nor runs."""

import copy
import functools
from unittest.mock import patch

import numpy as np
import safetensors.torch
import tiny
import torch
import transformers

from lanewise.engine.scheduling.guessing.drawn import DrawnDraft

NORMS = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"


def own_weights(size):
    rng = np.random.default_rng(0)
    weights = {name: 0.25 * rng.standard_normal(size) for name in NORMS}
    weights["fc"] = rng.standard_normal((size, 2 * size)) / np.sqrt(size)
    return {name: torch.tensor(values, dtype=torch.float32) for name, values in weights.items()}


def add_block(folder, name):
    """It is a copy of the last block."""
    model, path = tiny.reference(name), folder / "model.safetensors"
    tensors = safetensors.torch.load(path.read_bytes())
    last = f".layers.{model.config.num_hidden_layers - 1}."
    block = {f"mtp.layers.0.{key.partition(last)[2]}": each.clone() for key, each in tensors.items() if last in key}
    block |= {f"mtp.{key}.weight": values for key, values in own_weights(model.config.hidden_size).items()}
    safetensors.torch.save_file(tensors | block, path, {"format": "pt"})
    return folder


def expected_log_probabilities(name, tokens, guesses):
    """Of each guess, after the tokens and the guesses before it."""
    if name.startswith("gemma4"):
        return expected_of_the_assistant(name, tokens, guesses)
    model = tiny.reference(name)
    inner, weights = model.model, own_weights(model.config.hidden_size)

    def norm(key, x):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], 1 + weights[key], model.config.rms_norm_eps)

    hidden = inner(torch.tensor([tokens[:-1]])).last_hidden_state
    previous, ids, found = torch.nn.functional.pad(hidden, (0, 0, 1, 0)), list(tokens), []
    for guess in guesses:
        halves = norm(NORMS[0], inner.embed_tokens(torch.tensor([ids]))), norm(NORMS[1], previous)
        x = torch.cat(halves, -1) @ weights["fc"].T
        angles = inner.rotary_emb(x, torch.arange(len(ids)).expand(3, 1, -1))
        mask = torch.full((1, 1, len(ids), len(ids)), -torch.inf).triu(1)
        x = norm("norm", inner.layers[-1](x, position_embeddings=angles, attention_mask=mask))
        found.append(model.lm_head(x[0, -1]).log_softmax(-1)[guess].item())
        previous, ids = torch.cat([previous, x[:, -1:]], 1), [*ids, guess]
    return found


def guesses_of(model, prompt, count, each_round=3):
    """The reply's tokens; and for each length at which the block guessed, its tokens and their log probabilities."""
    rounds = {}

    def take(draft, token, log_probability):
        rounds.setdefault(draft._position, []).append((token, log_probability))
        draft.add(token, 0)
        return len(draft.guesses) < min(each_round, draft._most)

    with patch.object(DrawnDraft, "take", take):
        return model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True).tokens, rounds


@functools.cache
def assistant(name):
    """For the tiny Gemma 4 of this name."""
    text = copy.deepcopy(tiny.VARIANTS[name]) | {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2}
    text |= {"layer_types": ["sliding_attention", "full_attention"], "num_kv_shared_layers": 2}
    text |= {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "use_double_wide_mlp": False}
    config = transformers.Gemma4AssistantConfig(text_config=text, backbone_hidden_size=64)
    model = transformers.Gemma4AssistantForCausalLM(config).requires_grad_(False).eval()
    rng = np.random.default_rng(0)
    for parameter in model.parameters():
        noise = rng.standard_normal(parameter.shape)
        parameter.copy_(torch.from_numpy(0.7 + 0.1 * noise if noise.ndim == 1 else noise / np.sqrt(noise.shape[1])))
    return model


def expected_of_the_assistant(name, tokens, guesses):
    """As transformers drafts with it."""
    model, found = tiny.reference(name), []
    outputs = model.model(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
    previous, position = outputs.last_hidden_state[:, -1:], torch.tensor([[len(tokens) - 1]])
    # The window of the token that it feeds counts that token, which has no keys yet.
    window, keys = model.config.sliding_window - 1, dict(outputs.shared_kv_states)
    keys["sliding_attention"] = [each[:, :, -window:] for each in keys["sliding_attention"]]
    for token, guess in zip([tokens[-1], *guesses], guesses, strict=False):
        joined = torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), previous], -1)
        result = assistant(name)(inputs_embeds=joined, position_ids=position, shared_kv_states=keys)
        found.append(result.logits[0, -1].log_softmax(-1)[guess].item())
        previous = result.last_hidden_state
    return found
