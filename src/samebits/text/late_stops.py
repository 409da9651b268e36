"""The text of a sample that has both `min_tokens` and stop strings."""

from collections.abc import Sequence

from samebits.sampling_params import SamplingParams
from samebits.text.detokenizer import Detokenizer
from samebits.text.stops import StopMatcher
from samebits.text.vocabulary import Vocabulary


class LateStopDetokenizer(Detokenizer):
    """It seeks stop strings only in the text that follows the first `min_tokens` tokens."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], params: SamplingParams) -> None:
        super().__init__(vocabulary, prompt, params.stop, params.skip_special_tokens)
        self._min_tokens, self._added = params.min_tokens, 0

    def add(self, token: int) -> int:
        self._added += 1
        return super().add(token)

    def _match(self, matchers: list[StopMatcher], text: str, shown: bool) -> None:
        if self._added > self._min_tokens:
            super()._match(matchers, text, shown)
