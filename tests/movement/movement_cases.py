"""Random uses of each operator that moves data. A case is `(operands, result formats, attributes)`."""

import math

import numpy as np

from qjax.graph import Graph, Tensor
from support.graphs import indices, random_format, random_values, single_operator

INDEX, FLAG, FLOAT = (np.dtype(np.int32),), (np.dtype(bool),), (np.dtype(np.float32),)


class Cases:
    """Each upper-case method draws one case of the operator that it is named after."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype = rng, np.dtype(dtype)
        self.format = random_format(rng, dtype) if dtype in ("int8", "uint8", "int16") else (self.dtype,)
        self.same = [self.format]
        self.values = {}
        """For the inputs that cannot be any value of their type."""

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def coin(self):
        return bool(self.between(0, 1))

    def shape(self, rank=None, least=1):
        return (1, *(self.between(least, 5) for _ in range((rank or self.between(2, 4)) - 1)))

    def axis(self, rank):
        return self.between(-rank, rank - 1)

    def x(self, shape=None, format_=None):
        return Tensor("x", self.shape() if shape is None else shape, *(format_ or self.format))

    def constant(self, shape):
        return Tensor("c", shape, *self.format, data=np.asarray(random_values(self.rng, shape, self.dtype)))

    def computed(self, values):
        """Indices that arrive as an input."""
        tensor = Tensor("i", np.shape(values), np.int32)
        self.values[tensor] = np.asarray(values, np.int32)
        return tensor

    def either(self, values):
        return self.computed(values) if self.coin() else indices(values)

    def RESHAPE(self):
        x = self.x()
        return [x, indices([-1, x.shape[-1]] if self.coin() else x.shape[::-1])], self.same, {}

    def SQUEEZE(self):
        return [self.x((1, 3, 1, 2))], self.same, {"squeeze_dims": [(), (2,), (-2, 0)][self.between(0, 2)]}

    def EXPAND_DIMS(self):
        return [self.x(self.shape(3)), indices(self.axis(4))], self.same, {}

    def TRANSPOSE(self):
        x = self.x(self.shape(self.between(2, 5)))
        return [x, indices(self.rng.permutation(len(x.shape)))], self.same, {}

    def REVERSE_V2(self):
        first = self.between(0, 2)
        return [self.x(self.shape(4)), indices(range(first, first + self.between(1, 2)))], self.same, {}

    def BROADCAST_TO(self):
        rows = self.between(1, 4)
        return [self.x((1, rows, 1)), indices([2, 2, rows, 3])], self.same, {}

    def TILE(self):
        x = self.x()
        return [x, indices(self.rng.integers(1, 4, len(x.shape)))], self.same, {}

    def RESIZE_NEAREST_NEIGHBOR(self):
        x = self.x((1, self.between(1, 14), self.between(1, 14), 2))
        size = [2 * x.shape[1] if self.coin() else self.between(1, 30), self.between(1, 30)]
        return (
            [x, indices(size)],
            self.same,
            {"align_corners": self.coin(), "half_pixel_centers": self.coin()},
        )

    def PAD(self):
        x = self.x(self.shape(self.between(2, 5)))
        return [x, indices(self.rng.integers(0, 3, (len(x.shape), 2)))], self.same, {}

    def PADV2(self):
        return [*self.PAD()[0], self.constant((1,) if self.coin() else ())], self.same, {}

    def MIRROR_PAD(self):
        x, mode = self.x(), "REFLECT" if self.coin() else "SYMMETRIC"
        widths = [self.rng.integers(0, size + (mode == "SYMMETRIC"), 2) for size in x.shape]
        return [x, indices(widths)], self.same, {"mode": mode}

    def SPACE_TO_DEPTH(self):
        block = self.between(1, 3)
        return [self.x((1, 2 * block, 3 * block, 2))], self.same, {"block_size": block}

    def DEPTH_TO_SPACE(self):
        block = self.between(1, 3)
        return [self.x((1, 2, 3, 2 * block**2))], self.same, {"block_size": block}

    def SPACE_TO_BATCH_ND(self):
        x = self.x(self.shape(self.between(3, 4)))
        block = self.rng.integers(1, 4, len(x.shape) - 2)
        before = self.rng.integers(0, 3, len(block))
        after = -(before + x.shape[1:-1]) % block
        return [x, indices(block), indices(np.stack([before, after], 1))], self.same, {}

    def BATCH_TO_SPACE_ND(self):
        block = self.rng.integers(1, 4, self.between(1, 2))
        x = self.x((2 * math.prod(block), *self.shape(len(block) + 2, least=3)[1:]))
        return [x, indices(block), indices(self.rng.integers(0, 2, (len(block), 2)))], self.same, {}

    def CONCATENATION(self):
        shape = self.shape()
        axis = self.axis(len(shape))
        parts = []
        for _ in range(self.between(1, 4)):
            own = list(shape)
            own[axis] = self.between(1, 3) if axis % len(shape) else 1
            rescaled = self.dtype == np.uint8 and self.between(0, 3)
            parts.append(self.x(own, random_format(self.rng, "uint8") if rescaled else None))
        return parts, self.same, {"axis": axis}

    def PACK(self):
        shape = self.shape(3)
        return [self.x(shape), self.constant(shape), self.x(shape)], self.same, {"axis": self.axis(4)}

    def UNPACK(self):
        x = self.x()
        axis = self.axis(len(x.shape))
        return [x], self.same * x.shape[axis], {"axis": axis}

    def SPLIT(self):
        count = self.between(1, 3)
        axis = self.between(1, 2) - 3 * self.coin()
        return [indices(axis), self.x((1, 2 * count, count))], self.same * count, {}

    def SPLIT_V(self):
        sizes = self.rng.integers(1, 4, 3)
        x = self.x((1, sizes.sum(), 2))
        if self.coin():
            sizes[self.between(0, 2)] = -1
        return [x, indices(sizes), indices(-2 if self.coin() else 1)], self.same * 3, {}

    def SLICE(self):
        x = self.x()
        begin = [self.between(0, size - 1) for size in x.shape]
        size = [self.between(1, whole - start) for whole, start in zip(x.shape, begin, strict=True)]
        if self.coin():
            return [x, self.computed(begin), indices(size)], self.same, {}
        return [x, indices(begin), indices([-1 if self.coin() else n for n in size])], self.same, {}

    def STRIDED_SLICE(self):
        x = self.x(self.shape(least=3))
        masks = {name: self.between(0, 2 ** len(x.shape) - 1) for name in ("begin_mask", "end_mask")}
        shrunk, bounds = self.between(0, len(x.shape)), []
        for axis, size in enumerate(x.shape):
            step = 1 if axis == shrunk else int(self.rng.choice([1, 1, 2, 3, -1, -2]))
            low, high = sorted(self.rng.integers(0, size, 2))
            begin, end = (low, high + 1 + self.coin()) if step > 0 else (high, low - 1 - size)
            bounds.append((begin - size * self.coin(), end, step))
        masks["shrink_axis_mask"] = 1 << shrunk if shrunk < len(x.shape) else 0
        return [x, *map(indices, zip(*bounds, strict=True))], self.same, masks

    def DYNAMIC_UPDATE_SLICE(self):
        x = self.x()
        update = self.x([self.between(1, size) for size in x.shape])
        return [x, update, self.either(self.rng.integers(-2, 6, len(x.shape)))], self.same, {}

    def GATHER(self):
        x, shared = self.x(self.shape(4)), self.between(0, 2)
        axis = self.between(shared, 3)
        positions = self.rng.integers(
            0, x.shape[axis], x.shape[:shared] + self.shape(3)[self.between(1, 2) :]
        )
        return [x, self.either(positions)], self.same, {"axis": axis - 4 * self.coin(), "batch_dims": shared}

    def GATHER_ND(self):
        x = self.x()
        depth = self.between(1, len(x.shape))
        return [x, self.either(self.rng.integers(0, x.shape[:depth], (3, 2, depth)))], self.same, {}

    def SCATTER_ND(self):
        shape, depth = (3, 2, 4), self.between(1, 3)
        places = self.either(self.rng.integers(0, shape[:depth], (1, 4, depth)))
        return [places, self.x((1, 4, *shape[depth:])), indices(shape)], self.same, {}

    def EMBEDDING_LOOKUP(self):
        symmetric = Tensor("table", (7, 5), *self.format[:2], data=self.constant((7, 5)).data)
        result = FLOAT if self.dtype == np.int8 and self.coin() else self.format[:2]
        return [self.computed(self.rng.integers(0, 7, 4)), symmetric], [result], {}

    def SELECT(self):
        shape = (3, *self.shape(3)[1:])
        return (
            [self.x(shape[:1] if self.coin() else shape, FLAG), self.x(shape), self.x(shape)],
            self.same,
            {},
        )

    def SELECT_V2(self):
        shape = self.shape(4)
        condition, a, b = ([size if self.between(0, 2) else 1 for size in shape] for _ in range(3))
        return [self.x(condition, FLAG), self.x(a), self.x(b[self.between(0, 2) :])], self.same, {}

    def ARG_MAX(self):
        x = self.x((1, 3, self.between(1, 300)))
        return (
            [x, indices([self.axis(3) if self.coin() else 2])],
            [INDEX if self.between(0, 2) else ("int64",)],
            {},
        )

    ARG_MIN = ARG_MAX

    def TOPK_V2(self):
        return [self.x((1, 2, 90)), indices(self.between(1, 40))], [self.format, INDEX], {}

    def ONE_HOT(self):
        operands = [self.computed(self.rng.integers(-1, 5, (2, 3))), indices(4)]
        return [*operands, self.constant(()), self.constant(())], self.same, {"axis": self.between(-1, 2)}

    def FILL(self):
        return [indices(self.shape()), self.x(())], self.same, {}

    def ZEROS_LIKE(self):
        return [self.x()], self.same, {}

    def SHAPE(self):
        return [self.x()], [INDEX], {}

    RANK = SHAPE

    def BROADCAST_ARGS(self):
        return [indices([2, 1, 3]), indices([self.between(1, 5), 1])], [INDEX], {}

    def RANGE(self):
        step = int(self.rng.choice([1, 3, -2]))
        return [indices(2), indices(2 + np.sign(step) * self.between(1, 9)), indices(step)], [INDEX], {}

    def CAST(self):
        x = self.x()
        if self.dtype.kind == "f":
            self.values[x] = self.rng.uniform(0, 127, x.shape).astype(self.dtype)
        return [x], [(self.rng.choice(["int8", "uint8", "int16", "int32", "float32", "bool"]),)], {}


OPERATORS = sorted(name for name in vars(Cases) if name.isupper())


def draw(rng, op, dtype):
    """A graph of one node, and inputs for it."""
    cases = Cases(rng, dtype)
    operands, formats, attrs = getattr(cases, op)()
    graph = single_operator(op, operands, *formats, **attrs)
    return graph, [
        np.asarray(cases.values.get(t, random_values(rng, t.shape, t.dtype))) for t in graph.inputs
    ]


def side_by_side(graphs):
    """One graph that holds them all, so that one compilation serves every case."""
    graphs = list(graphs)
    return Graph(
        *(
            [part for graph in graphs for part in getattr(graph, side)]
            for side in ("inputs", "outputs", "nodes")
        )
    )
