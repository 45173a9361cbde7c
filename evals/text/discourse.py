"""Sentence starts, and the discourse words that connect sentences without stating a fact."""

import regex

NAME_ABBREVIATION = r"\b(?:\p{Lu}|Mrs?|Ms|Dr|Prof|St|Mt|Gen|Rev)"
"""A pattern for an initial or a title, whose period does not end a sentence."""
_SENTENCE_START = (
    rf"(?<=(?:\A|\n|(?:(?<!{NAME_ABBREVIATION})\.|[!?…։])[\"'\p{{Pe}}\p{{Pf}}]*\s|[。！？])"  # noqa: RUF001
    r"[\s\"'\p{Ps}\p{Pi}\p{Pd}¿¡*•]*)"
)
_SENTENCE_START_PATTERN = regex.compile(_SENTENCE_START)

_CONNECTIVES = (
    "however|additionally|moreover|furthermore|nevertheless|nonetheless|therefore|thus|hence|"
    "meanwhile|consequently|indeed|also|too|instead|although|though|whereas|while|whilst|because|"
    "but|despite|as well"
)
"""English words that are discourse words at any position."""
_SENTENCE_OPENERS = (
    # English conjunctions, prepositions, pronouns and quantifiers.
    "according to|after|before|since|when|whenever|if|unless|until|once|yet|so|then|besides|"
    "during|through|throughout|unlike|like|among|amongst|apart from|due to|given|based on|being|"
    "having|there|here|these|those|some|many|most|several|each|both|all|other|others|another|such|"
    r"our|my|your|we|you|i(?!\.)|not|no(?! entanto)|perhaps|maybe|often|sometimes|yesterday|later|"
    # German, French, Spanish, Portuguese, Italian and Russian.
    "jedoch|außerdem|allerdings|obwohl|während|aber|cependant|toutefois|mais|bien que|sin embargo|"
    "además|aunque|pero|no entanto|além disso|embora|porém|tuttavia|inoltre|sebbene|однако|хотя|"
    "также|но|кроме того"
)
"""Words that are discourse words at the start of a sentence."""
_INTRODUCTORY_EXPRESSIONS = (
    "yes|no|well|sure|okay|ok|oh|sorry|absolutely|certainly|definitely|of course|still|again|now|"
    "today|first|firstly|second|secondly|third|next|lastly|finally|overall|sadly|likewise|"
    "otherwise|afterwards?|in (?:addition|fact|short|summary|contrast|general|particular)|"
    "for (?:example|instance)|as a result|on the other hand|"
    r"\p{L}{3,}(?:al|ing|ed|ous|ent|ant|ive|ate|ful|ab|ib|ar|ari)ly|"
    "ja|nein|oui|non|de plus|sí|sì|sim|não|да|нет|конечно|например"
)
"""Expressions that are discourse words at the start of a sentence and before punctuation."""

_INTRODUCTION = rf"(?i:{_INTRODUCTORY_EXPRESSIONS}|{_CONNECTIVES})(?=[,.!;:](?:\s|$))"
_INTRODUCTION_PATTERN = regex.compile(rf"\b{_SENTENCE_START}{_INTRODUCTION}")
_DISCOURSE_PATTERN = regex.compile(
    rf"\b(?:{_SENTENCE_START}(?:{_INTRODUCTION}|(?i:{_CONNECTIVES}|{_SENTENCE_OPENERS}))"
    rf"|{_CONNECTIVES})\b(?!-)"
)


def is_sentence_start(text: str, offset: int) -> bool:
    """Return whether the word at `offset` is the first of a sentence or a line of `text`."""
    return bool(_SENTENCE_START_PATTERN.match(text, offset))


def mask_discourse_words(text: str, *, is_prose: bool = True) -> str:
    """Replace each character of the discourse words of `text` with a space, preserving offsets.

    If `is_prose` is False, `text` may be a title such as "After Hours", so only an introductory
    expression before punctuation is masked.
    """
    pattern = _DISCOURSE_PATTERN if is_prose else _INTRODUCTION_PATTERN
    return pattern.sub(lambda match: " " * len(match[0]), text)
