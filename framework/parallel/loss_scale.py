"""fp16's loss scale, for a step whose own code comes between the backward pass and the update."""

from collections.abc import Sequence

import torch
from torch.amp import GradScaler

from framework.parallel.gradient_norm import gradient_norm
from framework.shards import local


class UnscaledGradients:
    """Lets `take_step` see one optimizer's true gradients, or zeros if they have overflowed. It waits for no device.

    torch's scaler can unscale only once for an update. The scale is a power of two, so taking it out and putting it
    back changes no bit.
    """

    def __init__(self, scaler: GradScaler, device: torch.device) -> None:
        self._scaler, self._device = scaler, device
        self._has_overflowed = torch.zeros((), dtype=torch.bool, device=device)

    def unscale(self, gradients: Sequence[torch.Tensor]) -> None:
        """A collective, if they are sharded."""
        if self._scaler.is_enabled() and gradients:
            is_finite = gradient_norm(gradients, self._device, exact=False).isfinite()
            self._has_overflowed |= ~is_finite
            factor = is_finite / self._scale()
            for gradient in gradients:
                values = local(gradient)
                values.copy_((values.coalesce() if values.is_sparse else values).nan_to_num(0, 0, 0) * factor)

    def scale_again(self, gradients: Sequence[torch.Tensor]) -> None:
        """After an overflow they are not finite, so that the scaler skips the update and lowers the scale."""
        if self._scaler.is_enabled():
            factor = self._scale().masked_fill(self._has_overflowed, torch.inf)
            for gradient in gradients:
                local(gradient).mul_(factor)
            self._has_overflowed.zero_()

    def give_up(self) -> None:
        """No update has followed. After an overflow the scale is lowered all the same."""
        if self._scaler.is_enabled():
            scale = self._scale()
            self._scaler.update(torch.where(self._has_overflowed, scale * self._scaler.get_backoff_factor(), scale))
            self._has_overflowed.zero_()

    def _scale(self) -> torch.Tensor:
        return self._scaler.scale(torch.ones((), device=self._device))
