"""What each of llama-quantize's type names means, when it has an importance matrix."""

from collections.abc import Callable

from lanewise.quantizer.recipes.places import Place, Role

type Condition = Callable[[Place], bool]


class Rule:
    """The tensors with a role get a format, where all the conditions hold."""

    def __init__(self, role: Role, format: str, *conditions: Condition) -> None:
        self.role, self.format, self.conditions = role, format, conditions

    def covers(self, place: Place) -> bool:
        return place.role is self.role and all(holds(place) for holds in self.conditions)


class Recipe:
    """A tensor gets the format of the last rule that covers it, or else the usual one."""

    def __init__(self, name: str, file_type: int, usual: str, *rules: Rule) -> None:
        self.name, self.file_type, self.usual, self.rules = name, file_type, usual, rules

    def __repr__(self) -> str:
        return f"<Recipe {self.name}>"

    def format_at(self, place: Place) -> str:
        return next((rule.format for rule in reversed(self.rules) if rule.covers(place)), self.usual)


def _first(count: int) -> Condition:
    return lambda place: place.depth < count


def _first_of(parts: int) -> Condition:
    return lambda place: place.depth < place.full_depth // parts


def _earliest(place: Place) -> bool:
    """As many tensors as an eighth of the blocks, however many a block has."""
    return place.ordinal < place.model.blocks // 8


def _middle(place: Place) -> bool:
    return place.full_depth // 8 <= place.depth < 7 * place.full_depth // 8


def _favoured(place: Place) -> bool:
    """Both ends, and every third between them."""
    return not _middle(place) or (place.depth - place.full_depth // 8) % 3 == 2


def _grouped(place: Place) -> bool:
    """Four or more queries share a key, so more bits for the values cost little."""
    return place.model.queries_per_key >= 4


def _70b(place: Place) -> bool:
    return place.model.is_70b


def _many_experts(place: Place) -> bool:
    return place.model.experts >= 4


def _eight_experts(place: Place) -> bool:
    return place.model.experts == 8


def _expert(place: Place) -> bool:
    return "_exps." in place.name


HEAD, EMBEDDING, QUERY, KEY, VALUE, ATTENTION_OUTPUT, UP, GATE, DOWN, _ = Role

_GROUPED_VALUES = Rule(VALUE, "Q4_K", _grouped), Rule(VALUE, "Q5_K", _grouped, _70b)
_70B_VALUES = Rule(VALUE, "Q5_K", _70b)
_MIXTRAL_OUTPUT = Rule(ATTENTION_OUTPUT, "Q5_K", _eight_experts)


def _ordinary(name: str, file_type: int, usual: str, *rules: Rule) -> Recipe:
    mixtral = Rule(KEY, "Q8_0", _eight_experts), Rule(VALUE, "Q8_0", _eight_experts)
    return Recipe(name, file_type, usual, Rule(HEAD, "Q6_K"), *rules, *mixtral)


def _smallest(name: str, file_type: int, usual: str, *, better: str, attention_output: str) -> Recipe:
    return Recipe(
        name, file_type, usual,
        Rule(HEAD, "Q5_K"), Rule(EMBEDDING, better), Rule(DOWN, better, _earliest),
        Rule(VALUE, better), Rule(VALUE, "Q4_K", _grouped), Rule(VALUE, "Q4_K", _many_experts),
        Rule(KEY, "Q4_K", _eight_experts), Rule(ATTENTION_OUTPUT, attention_output), _MIXTRAL_OUTPUT,
    )  # fmt: skip


RECIPES = (
    _smallest("IQ1_S", 24, "IQ1_S", better="Q2_K", attention_output="IQ2_XXS"),
    _smallest("IQ1_M", 31, "IQ1_M", better="Q2_K", attention_output="IQ2_XXS"),
    _smallest("IQ2_XXS", 19, "IQ2_XXS", better="Q2_K", attention_output="IQ2_XXS"),
    _smallest("IQ2_XS", 20, "IQ2_XS", better="Q2_K", attention_output="IQ2_XS"),
    _smallest("IQ2_S", 28, "IQ2_XS", better="IQ3_S", attention_output="IQ3_S"),
    _smallest("IQ2_M", 29, "IQ2_S", better="IQ3_S", attention_output="IQ3_S"),
    _ordinary("IQ3_XXS", 23, "IQ3_XXS", Rule(HEAD, "Q5_K"), Rule(EMBEDDING, "IQ3_S"), Rule(QUERY, "IQ2_S"),
              Rule(KEY, "IQ2_S"), *_GROUPED_VALUES, Rule(ATTENTION_OUTPUT, "IQ3_S"), _MIXTRAL_OUTPUT),
    _ordinary("IQ3_XS", 22, "IQ3_S", Rule(QUERY, "IQ3_XXS"), Rule(KEY, "IQ3_XXS"), *_GROUPED_VALUES, _MIXTRAL_OUTPUT,
              Rule(UP, "IQ3_XXS", _middle), Rule(GATE, "IQ3_XXS", _middle)),
    _ordinary("IQ3_S", 26, "IQ3_S", *_GROUPED_VALUES, _MIXTRAL_OUTPUT),
    _ordinary("IQ3_M", 27, "IQ3_S", Rule(VALUE, "Q4_K"), _70B_VALUES, Rule(ATTENTION_OUTPUT, "Q4_K"), _MIXTRAL_OUTPUT,
              Rule(DOWN, "Q4_K", _first_of(8)), Rule(DOWN, "Q4_K", _eight_experts, _favoured)),
    _ordinary("IQ4_XS", 30, "IQ4_XS", Rule(VALUE, "Q5_K", _grouped), _MIXTRAL_OUTPUT),
    _ordinary("IQ4_NL", 25, "IQ4_NL", Rule(VALUE, "Q5_K", _grouped), _MIXTRAL_OUTPUT),

    _ordinary("Q2_K_S", 21, "Q2_K", *_GROUPED_VALUES, Rule(DOWN, "Q4_K", _first_of(8))),
    _ordinary("Q2_K", 10, "Q2_K", Rule(VALUE, "Q3_K"), Rule(VALUE, "Q4_K", _grouped), _70B_VALUES,
              Rule(ATTENTION_OUTPUT, "Q3_K"), _MIXTRAL_OUTPUT, Rule(DOWN, "Q3_K")),
    _ordinary("Q3_K_S", 11, "Q3_K", _70B_VALUES, _MIXTRAL_OUTPUT),
    _ordinary("Q3_K_M", 12, "Q3_K", Rule(VALUE, "Q4_K"), Rule(VALUE, "Q5_K", _first(2)), _70B_VALUES,
              Rule(ATTENTION_OUTPUT, "Q4_K"), _MIXTRAL_OUTPUT, Rule(DOWN, "Q4_K"), Rule(DOWN, "Q5_K", _first_of(16))),
    _ordinary("Q3_K_L", 13, "Q3_K", Rule(VALUE, "Q5_K"), Rule(DOWN, "Q5_K"),
              Rule(ATTENTION_OUTPUT, "Q5_K"), Rule(ATTENTION_OUTPUT, "Q3_K", _eight_experts)),
    _ordinary("Q4_K_S", 14, "Q4_K", Rule(VALUE, "Q5_K", _first(4)), _70B_VALUES, _MIXTRAL_OUTPUT,
              Rule(DOWN, "Q5_K", _first_of(8))),
    _ordinary("Q4_K_M", 15, "Q4_K", _70B_VALUES, Rule(VALUE, "Q6_K", _favoured), _MIXTRAL_OUTPUT,
              Rule(DOWN, "Q6_K", _favoured)),
    _ordinary("Q5_K_S", 16, "Q5_K"),
    _ordinary("Q5_K_M", 17, "Q5_K", Rule(VALUE, "Q6_K", _favoured), Rule(DOWN, "Q6_K", _favoured)),
    _ordinary("Q6_K", 18, "Q6_K"),

    _ordinary("TQ1_0", 36, "TQ1_0", Rule(EMBEDDING, "Q4_K")),
    _ordinary("TQ2_0", 37, "TQ2_0", Rule(EMBEDDING, "Q4_K")),
    _ordinary("Q1_0", 40, "Q1_0"),
    _ordinary("Q2_0", 41, "Q2_0", Rule(EMBEDDING, "Q4_K")),
    _ordinary("Q4_0", 2, "Q4_0", Rule(DOWN, "Q4_1", _first_of(8))),
    _ordinary("Q4_1", 3, "Q4_1"),
    _ordinary("Q5_0", 8, "Q5_0", Rule(DOWN, "Q5_1", _first_of(8))),
    _ordinary("Q5_1", 9, "Q5_1"),
    Recipe("Q8_0", 7, "Q8_0"),
    Recipe("MXFP4_MOE", 38, "Q8_0", *(Rule(role, "MXFP4", _expert) for role in (UP, GATE, DOWN))),
    Recipe("F16", 1, "F16"),
    Recipe("BF16", 32, "BF16"),
    Recipe("F32", 0, "F32"),
)  # fmt: skip
ALIASES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}
