"""What stays the same for all of a request's draws."""

from lanewise.compiler import Pointer, Struct, Value


class Settings(Struct):
    """Real numbers are the bits of a float64. The kernel narrows them, as Python would round in its caller's mode."""

    temperature: Value  # 0 takes the likeliest token
    top_k: Value  # less than the vocabulary, and 0 for no limit
    top_p: Value
    min_p: Value
    adjusts: Value  # whether there is any bias or penalty
    biases: Value  # how many
    biased_ids: Pointer  # int64
    bias_amounts: Pointer  # float64
    repetition_penalty: Value
    presence_penalty: Value
    frequency_penalty: Value
    prompt_length: Value
