"""What a config.json says about whether its model can be run at all."""

from typing import Any

from lanewise.files.errors import ModelFileError


def model_type(config: dict[str, Any], where: object) -> Any:
    """That of the language model. It raises if the weights are quantised in a way that GGUF has no format for."""
    kind, quantization = config.get("model_type"), config.get("quantization_config")
    is_mxfp4 = kind == "gpt_oss" and isinstance(quantization, dict) and quantization.get("quant_method") == "mxfp4"
    if quantization and not is_mxfp4:
        raise ModelFileError(f"{where} has a quantization_config: use the unquantised model, or a GGUF file of it")
    if kind == "mistral3" and isinstance(text := config.get("text_config"), dict):  # which wraps several kinds
        return text.get("model_type", "mistral")
    return kind
