"""all-MiniLM-L6-v2 on texts of 128 tokens, beside ONNX Runtime. It needs `pip install onnxruntime`, and the hub.

Each side goes from texts to unit vectors on two threads. ONNX Runtime is given whichever batch size suits it best.
An error is the mean distance from the vectors of ONNX Runtime's float32.
"""

from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import tokenizers
from common import once
from huggingface_hub import hf_hub_download

import lanewise as lw

MODEL, EXPORTED = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
THREADS, TOKENS, TEXTS, ROUNDS = 2, 128, 16, 7
BATCHES = 1, 4, 16
PAIRS = {"as stored / float32": (None, "onnx/model.onnx"), "Q8_0 / int8": ("Q8_0", "onnx/model_quantized.onnx")}


def read_texts(tokenizer):
    """English that comes with Python, each cut where its last token ends."""
    encodings = ((text, tokenizer.encode(text)) for _, text in sorted(topics.items()))
    texts = [text[: encoding.offsets[TOKENS - 2][1]] for text, encoding in encodings if len(encoding) > TOKENS]
    return [text for text in texts if len(tokenizer.encode(text)) == TOKENS][:TEXTS]


def onnx_session(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = THREADS, 1
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or its threads would spin into our turn
    return onnxruntime.InferenceSession(hf_hub_download(EXPORTED, file), options, ["CPUExecutionProvider"])


def onnx_embed(session, tokenizer, texts, batch):
    ids, means = np.array([tokenizer.encode(text).ids for text in texts], np.int64), []
    for part in np.split(ids, range(batch, len(ids), batch)):
        inputs = {"input_ids": part, "attention_mask": np.ones_like(part), "token_type_ids": np.zeros_like(part)}
        means.append(session.run(None, inputs)[0].mean(axis=1))
    rows = np.concatenate(means)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True)


def main():
    tokenizer = tokenizers.Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    texts, exact = read_texts(tokenizer), None
    print(f"{len(texts)} texts of {TOKENS} tokens, {THREADS} threads, ONNX Runtime {onnxruntime.__version__}")
    print("| lanewise / ONNX Runtime | Texts a second | Theirs | Their batch | Ratio | Error | Their error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for title, (quantize, file) in PAIRS.items():
        model, session = lw.load(MODEL, THREADS, quantize=quantize), onnx_session(file)
        calls = [partial(model.embed, texts), *(partial(onnx_embed, session, tokenizer, texts, n) for n in BATCHES)]
        vectors = [call() for call in calls]
        exact = vectors[1] if exact is None else exact
        errors = [np.linalg.norm(each - exact, axis=1).mean() for each in vectors]
        rates = len(texts) / np.median([[once(call) for call in calls] for _ in range(ROUNDS)], axis=0)
        best = 1 + int(rates[1:].argmax())
        speeds = f"{rates[0]:.1f} | {rates[best]:.1f} | {BATCHES[best - 1]} | {rates[0] / rates[best]:.2f}x"
        print(f"| {title} | {speeds} | {errors[0]:.1e} | {errors[best]:.1e} |", flush=True)


if __name__ == "__main__":
    main()
