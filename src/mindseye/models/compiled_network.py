"""CPU inference for small networks, as Numba kernels whose result for a row does not depend on the other rows.

A BLAS library selects its algorithm by the batch size, so its rounding changes with the batch. Here each output is one
fixed sequence of multiply-adds. One call runs the whole network, on tiles of rows that fit in the CPU cache.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from mindseye.envs.kernels import create_aligned_zeros, kernel

_VECTOR_SIZE = 16  # Output channels in one accumulator.
# Rows in one tile. Their accumulators must fit in registers, and AVX2 has 16 registers of half a vector each.
_TILE_ROWS = 8 if "+avx512f" in get_host_cpu_features() else 6

# Columns of the layer table, which locates each layer in the arrays that all layers share.
_FIRST_POSITION, _FIRST_PATCH_OFFSET, _FIRST_WEIGHT, _POSITION_COUNT, _PATCH_SIZE, _VECTOR_COUNT, _HAS_RELU = range(7)


class Layer(NamedTuple):
    """A convolution. A dense layer is one whose kernel covers its whole input."""

    weight: np.ndarray
    """(outputs, kernel height, kernel width, input channels), or (outputs, inputs) for a dense layer."""
    bias: np.ndarray
    has_relu: bool = False
    stride: int = 1
    padding: int = 0
    """Must be 0 in the first layer."""


class CompiledNetwork:
    """Maps (rows, *input_shape), uint8 or float32, to float32 (rows, outputs). The last layer must be dense.

    `input_shape` is (height, width, channels). An instance has one scratch array, so only one thread may call it.
    `input_mean`, of shape `input_shape`, is subtracted from each row before the first layer.
    """

    def __init__(
        self, input_shape: tuple[int, int, int], layers: Sequence[Layer], input_mean: np.ndarray | None = None
    ) -> None:
        # `offsets` contains the index of each of a layer's inputs within one row of the scratch array.
        row_size = int(np.prod(input_shape))
        offsets = np.arange(row_size).reshape(input_shape)
        layer_table: list[tuple[int, ...]] = []
        positions: list[np.ndarray] = []
        patch_offsets: list[np.ndarray] = []
        weights: list[np.ndarray] = []
        for layer, next_padding in zip(layers, [layer.padding for layer in layers[1:]] + [0], strict=True):
            kernel_shape = offsets.shape if layer.weight.ndim == 2 else layer.weight.shape[1:]
            patches = np.lib.stride_tricks.sliding_window_view(offsets, kernel_shape)
            patches = patches[:: layer.stride, :: layer.stride, 0]
            height, width = patches.shape[:2]
            packed_weights = _pack_weights(layer)
            output_shape = height + 2 * next_padding, width + 2 * next_padding, len(packed_weights) * _VECTOR_SIZE
            row_size = _round_up_to_vector_size(row_size)
            output_offsets = row_size + np.arange(np.prod(output_shape)).reshape(output_shape)
            interior = output_offsets[next_padding : next_padding + height, next_padding : next_padding + width, 0]
            start_indices = [sum(map(len, arrays)) for arrays in (positions, patch_offsets, weights)]
            layer_table.append(
                (*start_indices, height * width, patches[0, 0].size, len(packed_weights), layer.has_relu)
            )
            positions.append(np.column_stack([patches[..., 0, 0, 0].ravel(), interior.ravel()]))
            patch_offsets.append((patches[0, 0] - patches[0, 0, 0, 0, 0]).ravel())
            weights.append(packed_weights.ravel())
            row_size += output_offsets.size
            offsets = output_offsets[..., : len(layer.bias)]
        self._output_offset = int(offsets.flat[0])
        self._output_size = offsets.size
        self._kernel_arrays = (
            _copy_aligned(np.zeros(0) if input_mean is None else input_mean.ravel()),
            np.array(layer_table, np.int64),
            np.concatenate(positions),
            np.concatenate(patch_offsets),
            _copy_aligned(np.concatenate(weights)),
            # An odd number of cache lines in a row puts a tile's rows into different cache sets.
            create_aligned_zeros((_TILE_ROWS, row_size | _VECTOR_SIZE)),
        )

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        outputs = np.empty((len(inputs), self._output_size), np.float32)
        _run_network(
            np.ascontiguousarray(inputs).reshape(len(inputs), -1), *self._kernel_arrays, self._output_offset, outputs
        )
        return outputs


def _round_up_to_vector_size(size: int) -> int:
    return -(-size // _VECTOR_SIZE) * _VECTOR_SIZE


def _pack_weights(layer: Layer) -> np.ndarray:
    """Return (vectors, 1 + patch size, vector size): each vector of biases, followed by its weights."""
    matrix = np.column_stack([layer.bias, layer.weight.reshape(len(layer.bias), -1)])
    padded = np.zeros((_round_up_to_vector_size(len(matrix)), matrix.shape[1]), np.float32)
    padded[: len(matrix)] = matrix
    return padded.reshape(-1, _VECTOR_SIZE, matrix.shape[1]).swapaxes(1, 2)


def _copy_aligned(array: np.ndarray) -> np.ndarray:
    aligned = create_aligned_zeros(array.shape)
    aligned[:] = array
    return aligned


@intrinsic
def _compute_tile(
    typing_context: Any, scratch: Any, source: Any, target: Any, patch_offsets: Any, weights: Any, has_relu: Any
) -> Any:
    """In each row of `scratch`, multiply the patch at `source` by `weights` and store one vector at `target`.

    Numba does not keep a tile of accumulators in vector registers, so this emits portable LLVM vector instructions.
    """
    signature = types.void(scratch, types.intp, types.intp, patch_offsets, weights, types.boolean)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector_type = ir.VectorType(ir.FloatType(), _VECTOR_SIZE)
        scratch, patch_offsets, weights = (
            context.make_array(signature.args[index])(context, builder, arguments[index]) for index in (0, 3, 4)
        )
        source, target, has_relu = (arguments[index] for index in (1, 2, 5))
        create_constant = source.type
        multiply_add = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector_type, [vector_type] * 3), f"llvm.fmuladd.v{_VECTOR_SIZE}f32"
        )

        def get_vector_pointer(pointer: Any, offset: Any) -> Any:
            return builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())

        def broadcast_scalar(value: Any) -> Any:
            first_lane = builder.insert_element(vector_type(None), value, ir.IntType(32)(0))
            return builder.shuffle_vector(first_lane, first_lane, ir.VectorType(ir.IntType(32), _VECTOR_SIZE)(None))

        row_size = builder.extract_value(scratch.shape, 1)
        rows = [builder.gep(scratch.data, [builder.mul(row_size, create_constant(row))]) for row in range(_TILE_ROWS)]
        patches = [builder.gep(row, [source]) for row in rows]
        bias = builder.load(get_vector_pointer(weights.data, create_constant(0)), align=4)
        accumulators = [cgutils.alloca_once_value(builder, bias) for _ in rows]
        with cgutils.for_range(builder, patch_offsets.nitems) as loop:
            offset = builder.load(builder.gep(patch_offsets.data, [loop.index]))
            weight_offset = builder.mul(builder.add(loop.index, create_constant(1)), create_constant(_VECTOR_SIZE))
            weight = builder.load(get_vector_pointer(weights.data, weight_offset), align=4)
            for patch, accumulator in zip(patches, accumulators, strict=True):
                value = broadcast_scalar(builder.load(builder.gep(patch, [offset])))
                builder.store(builder.call(multiply_add, [value, weight, builder.load(accumulator)]), accumulator)
        for row, accumulator in zip(rows, accumulators, strict=True):
            total = builder.load(accumulator)
            rectified = builder.select(builder.fcmp_ordered("<", total, vector_type(None)), vector_type(None), total)
            builder.store(builder.select(has_relu, rectified, total), get_vector_pointer(row, target), align=4)

    return signature, generate_code


@kernel
def _run_network(
    inputs: np.ndarray,
    input_mean: np.ndarray,
    layers: np.ndarray,
    positions: np.ndarray,
    patch_offsets: np.ndarray,
    weights: np.ndarray,
    scratch: np.ndarray,
    output_offset: int,
    outputs: np.ndarray,
) -> None:
    for first_row in range(0, len(inputs), _TILE_ROWS):
        row_count = min(len(inputs) - first_row, _TILE_ROWS)
        for row in range(row_count):
            if len(input_mean):
                for index in range(inputs.shape[1]):
                    scratch[row, index] = np.float32(inputs[first_row + row, index]) - input_mean[index]
            else:
                for index in range(inputs.shape[1]):
                    scratch[row, index] = inputs[first_row + row, index]
        for layer_index in range(len(layers)):
            layer = layers[layer_index]
            offsets = patch_offsets[layer[_FIRST_PATCH_OFFSET] : layer[_FIRST_PATCH_OFFSET] + layer[_PATCH_SIZE]]
            for vector_index in range(layer[_VECTOR_COUNT]):
                first_channel = vector_index * _VECTOR_SIZE
                vector_weights = weights[layer[_FIRST_WEIGHT] + first_channel * (1 + len(offsets)) :]
                for position in range(layer[_FIRST_POSITION], layer[_FIRST_POSITION] + layer[_POSITION_COUNT]):
                    source, target = positions[position, 0], positions[position, 1] + first_channel
                    _compute_tile(scratch, source, target, offsets, vector_weights, layer[_HAS_RELU] != 0)
        for row in range(row_count):
            results = scratch[row, output_offset:]
            for index in range(outputs.shape[1]):
                outputs[first_row + row, index] = results[index]
