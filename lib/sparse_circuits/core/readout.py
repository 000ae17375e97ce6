"""Reading what a part of the model writes, straight through the unembedding.

This is direct logit attribution, in the whole model. The part is an attention edge, an MLP or a
neuron. The *references* are other versions of the prompt, with which it is compared.

1. Take the vector that the part adds to the residual stream at the last position, minus what it
   adds on average on the references.
2. Put that through the final norm, with the norm's scale held as it is on the prompt. That makes
   the norm linear, so the parts' vectors add up.
3. Its *direct share* is what it then adds to the answer's logit, as a share of that logit.
4. It *says* the tokens whose logits it raises most, but only if they stand far out from the rest.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .modules import centre, gain, weight
from .references import Prompt

WORDS = 3  # that a part says at most
# A token's *lift* is how many standard deviations its logit rises above the mean. The top token of
# a random vector has a lift of 4 to 5, so a lower one than this is taken for noise.
LEAST_LIFT = 6.0
NEAR = 0.75  # a further word needs this share of the top word's lift
NO_WORD = -1


class Readout:
    """Reads vectors at the last position of `prompt`. Only the first `vocab` tokens exist.

    The answer's logit is the mean logit of the tokens `answers`, minus that of `wrong_answers`, or
    if there are none, minus that of all tokens. Direct shares are shares of that logit. If
    `of_difference`, they are shares of its difference from the references' mean.
    """

    def __init__(
        self,
        prompt: Prompt,
        vocab: int,
        answers: Sequence[int],
        wrong_answers: Sequence[int],
        of_difference: bool,
    ) -> None:
        self.prompt, self.network = prompt, prompt.network
        self.unembedding, state = self.network.unembedding[:vocab], prompt.state
        rivals = self.unembedding[list(wrong_answers)] if wrong_answers else self.unembedding
        direction = self.unembedding[list(answers)].to(state).mean(0) - rivals.to(state).mean(0)
        # A state is the output of the final norm, and `background` holds the references' means.
        total = state - prompt.background.states.mean(0) if of_difference else state
        self.direction = direction / (total @ direction)  # [width]

    def normalised(self, written: Tensor) -> Tensor:
        """Step 2: put vectors [..., width] through the final norm, at the prompt's own scale.

        The scale is what the norm multiplies by: one over the root mean square of its input.
        """
        norm, scale = self.network.final_norm, self.prompt.recorded("final_scale")[0, -1]
        return gain(norm) * scale * centre(norm, written)

    def direct(self, written: Tensor) -> Tensor:
        """Step 3: return the direct share of each vector [..., width]."""
        return self.normalised(written) @ self.direction

    def says(self, written: Tensor) -> np.ndarray:
        """Step 4: return the tokens [vector, WORDS] that each vector says, padded with NO_WORD."""
        if not len(written):
            return np.full((0, WORDS), NO_WORD)
        logits = F.linear(self.normalised(written), self.unembedding.to(written))
        lifts = (logits - logits.mean(-1, keepdim=True)) / logits.std(-1, keepdim=True)
        lifts, ids = lifts.topk(WORDS)
        stands_out = lifts >= (NEAR * lifts[:, :1]).clamp(min=LEAST_LIFT)
        return ids.masked_fill(~stands_out, NO_WORD).cpu().numpy()

    def messages(self, places: np.ndarray) -> Tensor:
        """Step 1 for attention edges [edge, 4], given by layer, head, query and key.

        It returns [edge, width], with zeros for those whose query is not the last position.
        """
        prompt, means = self.prompt, self.prompt.background
        layer, head, query, key = torch.as_tensor(places, device=self.network.device).T
        written = prompt.state.new_zeros(len(places), self.network.width)
        for current, block in enumerate(self.network.blocks):
            here = (layer == current) & (query == len(prompt.ids) - 1)
            h, k = head[here], key[here]
            own = prompt.weights[current, h, -1, k, None] * prompt.values[current, h, k]
            # The mean value is already weighted by attention, so this product is the mean message.
            mean = means.weights[current, h, -1, k, None] * means.values[current, h, k]

            # Give each a z that is 0 but for its own head, and put that through the output matrix.
            z = written.new_zeros(len(h), block.heads, block.d_head)
            z[torch.arange(len(h), device=h.device), h] = own - mean
            output = z.flatten(1) @ weight(block.maps["out"]).to(z)
            written[here] = self._after(block.after_attention, "attention", current, output)
        return written

    def mlps(self) -> Tensor:
        """Step 1 for each layer's MLP, [layer, width]."""
        return self.prompt.recorded("mlp")[:, -1] - self.prompt.background.mlps[:, -1]

    def neurons(self, layer: int) -> Tensor:
        """Step 1 for each neuron of one layer, [neuron, width]."""
        prompt, block = self.prompt, self.network.blocks[layer]
        beyond_mean = prompt.recorded("neurons")[layer, -1] - prompt.background.neurons[layer]
        output = beyond_mean[:, None] * weight(block.maps["down"]).to(beyond_mean)
        return self._after(block.after_mlp, "mlp", layer, output)

    def _after(self, norm: torch.nn.Module | None, part: str, layer: int, output: Tensor) -> Tensor:
        """Apply the norm that some families put after attention or the MLP, at its own scale."""
        if norm is None:
            return output
        return gain(norm) * self.prompt.recorded(f"{part}_output_scale")[layer, -1] * output
