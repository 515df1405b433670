"""`quant_method: mxfp4`, which gpt-oss's stacked experts have: blocks of 32 E2M1 codes, each with a power of two."""

import torch

from smidgen.checkpoint.formats.format_reader import FormatReader
from smidgen.checkpoint.formats.groups import check_grid, read_scales, scale_dtype
from smidgen.checkpoint.slices import WeightSlice
from smidgen.weights import E2M1, FloatWeight, WeightMetadata, consecutive_groups

BLOCK = 32
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)


class Mxfp4Reader(FormatReader):
    name = "mxfp4"

    def holds(self, module: str) -> bool:
        return f"{module}.blocks" in self.tensors

    def read(self, module: str, weight_slice: WeightSlice) -> FloatWeight:
        outputs, inputs = weight_slice.shape
        shape = self._blocks_shape(module, outputs, inputs)
        blocks = self.tensors.read(f"{module}.blocks", shape, [torch.uint8], weight_slice.cut(1, BLOCK))
        scales = read_scales(
            self.tensors, f"{module}.scales", outputs=outputs, inputs=inputs, block=(1, BLOCK), dtypes=_EXPONENTS
        )
        return FloatWeight(
            codes=blocks.flatten(1),
            scales=scales,
            groups=consecutive_groups(inputs, BLOCK),
            table=E2M1,
            output_scales=torch.ones(outputs, device=blocks.device),
        )

    def metadata(self, module: str, outputs: int, inputs: int) -> WeightMetadata:
        scales = f"{module}.scales"
        self.tensors.checked_shape(f"{module}.blocks", self._blocks_shape(module, outputs, inputs), [torch.uint8])
        check_grid(self.tensors, scales, outputs=outputs, inputs=inputs, block=(1, BLOCK), dtypes=_EXPONENTS)
        dtype = scale_dtype(self.tensors, scales)
        return WeightMetadata(inputs=inputs, dtype=dtype, coding="float", bits=4, group_size=BLOCK)

    def _blocks_shape(self, module: str, outputs: int, inputs: int) -> tuple[int, int, int]:
        if inputs % BLOCK:
            problem = f"cannot hold the {inputs} inputs of config.json, which are not whole blocks of {BLOCK}"
            raise self.tensors.error(f"{module}.blocks", problem)
        return outputs, inputs // BLOCK, BLOCK // 2
