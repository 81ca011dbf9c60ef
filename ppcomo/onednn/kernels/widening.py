"""Rearranges maps and weights whose channels are too few to fill a vector."""

from ppcomo.onednn.kernels import values
from ppcomo.onednn.kernels.jit import Program, kernel
from ppcomo.onednn.kernels.values import INT32, LANES, MASK, VECTOR, WORDS, Array, Lanes, Value
from ppcomo.onednn.kernels.windows import Windows


@kernel
def space_to_depth(k: Program, x: Array, y: Array, *sizes: Value, w: Windows) -> None:
    """Each rectangle of pixels becomes one pixel, with all their channels."""
    grid, channels, steps = w.grid(sizes), w.channels, w.stride
    depth = steps[0] * steps[1] * channels
    for tile in k.share(grid.tiles):
        place = grid.locate(tile, steps)
        for i in range(steps[0]):
            x.prefetch(place(i, 0, Lanes(k.integer(512))).start)
        y.prefetch(tile * depth + 512)
        for start in range(0, depth, LANES):
            owners, total = [(start + lane) // channels for lane in range(LANES)], k.constant(0)
            for pixel in sorted(set(owners) & set(range(depth // channels))):
                mask = MASK([int(it == pixel) for it in owners])
                c = Lanes(k.integer(start - pixel * channels), mask=mask)
                total += x[place(pixel // steps[1], pixel % steps[1], c)]
            y[Lanes(k.integer(start)).below(depth) + tile * depth] = total


@kernel
def gather(k: Program, x: Array, places: Array, y: Array, size: Value) -> None:
    """y = x[places - 1], or 0 where a place is 0. Places are whole float32 numbers."""
    builder, name = x.builder, f"llvm.masked.gather.v{LANES}f32.v{LANES}p0"
    for i in k.share_lanes(size):
        place = places[i]
        offsets = builder.fptosi((place - 1).ir, WORDS)
        pointers = builder.gep(x.address, [offsets], source_etype=values.FLOAT)
        pointers.type = values.vector_of(values.ADDRESS)
        arguments = pointers, INT32(1), (place > 0).ir, VECTOR(None)
        y[i] = place.new(values.intrinsic(builder, name, VECTOR, *arguments))
