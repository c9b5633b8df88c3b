"""Runs a kernel's PTX in NumPy. A register is an array with one value for each thread of the grid.

The threads at the earliest instruction run first, so a warp that has split meets again.
"""

import re

import numpy as np

from kernels_pallas import instructions

_TYPES = {"pred": np.bool_, "f16": np.float16, "f32": np.float32}
_TYPES |= {
    f"{k}{n}": np.dtype(f"{t}{n // 8}").type for k, t in ("bu", "uu", "si") for n in (8, 16, 32, 64)
}
_COMPARISONS = {"eq": np.equal, "ne": lambda a, b: (a < b) | (a > b), "lt": np.less}
_COMPARISONS |= {"le": np.less_equal, "gt": np.greater, "ge": np.greater_equal}
_SIMPLE = {
    "mov": lambda a: a,
    "cvta": lambda a: a,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "rcp": np.reciprocal,
    "ex2": np.exp2,
    "lg2": np.log2,
    "fma": lambda a, b, c: np.float64(a) * b + c,
    "rem": np.fmod,
}
_APART = 40  # Array n is at address (n + 1) << 40, so a stray access finds none.
_UNWRITTEN = 0xFF  # As a float, not a number.


class Program:
    def __init__(self, ptx):
        text = re.sub(r"//.*|\.loc\s.*", "", ptx)
        self.threads = int(re.search(r"\.(?:max|req)ntid (\d+)", text)[1])
        body = text[text.index("{", text.index(".entry")) + 1 :].split(".section")[0]
        self.code, self.labels = [], {}
        for statement in body.split(";")[:-1]:
            for label in re.findall(r"(\$\w+):", statement):
                self.labels[label] = len(self.code)
            statement = re.sub(r"\$\w+:", "", statement).lstrip("{} \t\n")
            if not statement.startswith("."):
                guard, name, rest = re.match(r"(?:@(\S+)\s+)?(\S+)(.*)", statement, re.S).groups()
                operands = re.findall(r"\{.*?\}|[^,\s]+", rest)
                self.code.append((guard, name.split("."), operands))
        self.targets = {self.labels[each[0]] for _, name, each in self.code if name[0] == "bra"}

    def run(self, grid, arrays, shared_bytes):
        """`grid` is x, y and z. The arrays are the parameters, and change in place."""
        with np.errstate(all="ignore"):
            _Machine(self, grid, arrays, shared_bytes).run()


class _Machine:
    def __init__(self, program, grid, arrays, shared_bytes):
        self.program, self.arrays = program, [each.reshape(-1).view(np.uint8) for each in arrays]
        *places, thread = np.indices((*grid[::-1], program.threads), np.uint64).reshape(4, -1)
        self.block = np.arange(len(thread)) // program.threads
        self.shared = np.full((self.block[-1] + 1, shared_bytes), _UNWRITTEN, np.uint8)
        self.registers = {"%tid.x": thread, "%tid.y": 0 * thread, "%tid.z": 0 * thread}
        for axis, place, size, threads in zip(
            "xyz", places[::-1], grid, (program.threads, 1, 1), strict=True
        ):
            sizes = {f"%nctaid.{axis}": 0 * thread + size, f"%ntid.{axis}": 0 * thread + threads}
            self.registers |= sizes | {f"%ctaid.{axis}": place}

    def run(self):
        code = self.program.code
        at = np.zeros(len(self.block), int)
        while places := np.unique(at[at < len(code)]).tolist():
            ready = ((n, self.whole(at == n, code[n])) for n in places)
            place, threads = next((pair for pair in ready if pair[1].any()), (None, None))
            assert threads is not None, "threads wait for each other at different instructions"
            while True:
                guard, name, operands = code[place]
                self.active = np.flatnonzero(threads)
                if guard:
                    self.active = self.active[self.read(guard, np.bool_)]
                place += 1
                if name[0] in ("bra", "ret"):
                    at[threads] = place
                    at[self.active] = self.program.labels[operands[0]] if operands else len(code)
                    break
                if len(self.active):
                    self.execute(name[0], name[1:], operands)
                if place in self.program.targets or self.whole(threads, code[place]) is not threads:
                    at[threads] = place
                    break

    def whole(self, threads, instruction):
        """Those that need not wait for others at this instruction."""
        _, name, operands = instruction
        if "sync" not in name:
            return threads
        span = 32
        if name[0] == "bar" and "warp" not in name:
            span = int(operands[1]) if operands[1:] else self.program.threads
        complete = threads.reshape(-1, span).all(axis=1).repeat(span)
        return threads if np.array_equal(complete, threads) else complete

    def read(self, operand, dtype):
        if operand[0] == "!":
            return ~self.read(operand[1:], dtype)
        if operand in self.registers:
            bits = self.registers[operand][self.active]
        else:
            assert operand[0] != "%", f"{operand} is read before it is written"
            named = "0" if "shmem" in operand else operand
            number = int(named.replace("0f", "0x", named.startswith("0f")).rstrip("U"), 0)
            bits = np.full(len(self.active), number % 2**64, np.uint64)
        return bits != 0 if dtype is np.bool_ else bits.astype(f"u{dtype().itemsize}").view(dtype)

    def write(self, operand, values):
        bits = values.view(f"u{values.itemsize}") if values.dtype.kind == "f" else values
        register = self.registers.setdefault(operand, np.zeros(len(self.block), np.uint64))
        register[self.active] = bits.astype(np.uint64)

    def execute(self, name, options, operands):
        types = [_TYPES[each] for each in options if each in _TYPES]
        if name in ("ld", "st", "atom", "prefetch"):
            return self.access(name, options, operands, types[0] if types else np.uint8)
        if name in ("bar", "fence"):
            return None
        if name == "elect":
            results, made = operands[0].split("|"), [0 * self.active, self.active % 32 == 0]
        elif name == "mma":
            results, left, right, sums = map(_elements, operands)
            sums = [self.read(each, types[0]) for each in sums]
            sides = ([self.read(each, np.int32) for each in side] for side in (left, right))
            made = instructions.add_product(".".join(options[-3:-1]), sums, *sides)
        elif name == "mov" and "{" in "".join(operands):
            results, sources = map(_elements, operands)
            # LLVM may pack a register that has no value, and then drop that half.
            sources = [s if s in self.registers or s[0] != "%" else "-1" for s in sources]
            part = _TYPES[f"u{8 * types[0]().itemsize // len(sources)}"]
            whole = np.stack([self.read(each, part) for each in sources], axis=1)
            made = whole.view(f"u{types[0]().itemsize // len(results)}").T
        else:
            results, made = operands[:1], [self.compute(name, options, types, operands[1:])]
        for result, values in zip(results, made, strict=True):
            self.write(result, values)
        return None

    def compute(self, name, options, types, operands):
        dtype = types[-1]
        values = [self.read(each.lstrip("!"), dtype) for each in operands]
        a, b = values[0], values[-1]
        match name:
            case "mul" | "mad" if "wide" in options or "hi" in options:
                wide = np.dtype(f"{a.dtype.kind}{2 * a.itemsize}").type
                product = a.astype(wide) * values[1]
                if "hi" in options:
                    return (product >> 8 * a.itemsize).astype(dtype)
                return product + self.read(operands[2], wide) if name == "mad" else product
            case "mul" | "mad":
                return sum(values[2:], a * values[1])
            case "div":
                return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
            case "min" | "max":
                function = {"min": (np.fmin, np.minimum), "max": (np.fmax, np.maximum)}[name]
                return function["NaN" in options].reduce(values)
            case "shl" | "shr":
                count = self.read(operands[1], np.uint32).clip(0, 64).astype(dtype)
                return a << count if name == "shl" else a >> count
            case "shf":
                both, count = values[1].astype(np.uint64) << 32 | a, b & 31
                return (both << count >> 32 if "l" in options else both >> count).astype(dtype)
            case "bfe":
                start, length = (int(each) for each in operands[1:])
                return a << 8 * a.itemsize - start - length >> 8 * a.itemsize - length
            case "setp" if options[1] in ("and", "or", "xor"):
                compared = self.compute(name, options[::2], types, operands[:2])
                return _SIMPLE[options[1]](compared, self.read(operands[2], np.bool_))
            case "setp":
                unordered = options[0] not in _COMPARISONS and np.isnan(a) | np.isnan(b)
                if options[0] in ("nan", "num"):
                    return unordered ^ (options[0] == "num")
                return _COMPARISONS[options[0].removesuffix("u")](a, b) | unordered
            case "selp":
                return np.where(self.read(operands[2], np.bool_), a, values[1])
            case "cvt" if "f16x2" in options:
                return instructions.halves(b, a)
            case "cvt":
                assert not {"rni", "rzi", "rpi"} & set(options), options
                a = np.nan_to_num(a).clip(0, 1) if "sat" in options else a
                return a.astype(types[0])
            case "prmt":
                return instructions.pick_bytes(*(each.view(np.int32) for each in values))
            case "shfl" if "idx" in options:
                return instructions.shuffle(a, values[1].astype(int))
            case "redux":
                return instructions.across_warp(options[1], a)
        if name == "fma" and "rm" in options:
            exact = _SIMPLE[name](*values)
            near = exact.astype(dtype)
            return np.where(near > exact, np.nextafter(near, -np.inf), near)
        return _SIMPLE[name](*values).astype(dtype)

    def access(self, name, options, operands, dtype):
        [address] = [each[1:-1] for each in operands if each[0] == "["]
        base, _, offset = address.partition("+")
        if options[0].startswith("param"):
            number = int(base.rpartition("_")[2])
            return self.write(operands[0], np.full(len(self.active), number + 1 << _APART))
        is_shared = any(each.startswith("shared") for each in options)
        starts = self.read(base, np.uint32 if is_shared else np.uint64).astype(np.int64)
        starts += int(offset or 0)
        if is_shared:
            starts &= 2**32 - 1
            memory, size = self.shared.reshape(-1), self.shared.shape[1]
            origin = self.block[self.active] * size
        else:
            assert "global" in options, options
            if len(numbers := np.unique(starts >> _APART)) > 1:
                everyone = self.active  # The compiler chose between two arrays' addresses.
                for each in numbers:
                    self.active = everyone[starts >> _APART == each]
                    self.access(name, options, operands, dtype)
                return None
            memory, origin = self.arrays[(starts[0] >> _APART) - 1], 0
            starts, size = starts & 2**_APART - 1, len(memory)
        registers = _elements(operands[name == "st"])
        length = len(registers) * dtype().itemsize
        assert not np.any(starts % length) and starts.max() + length <= size, (name, operands)
        values, places = memory.view(dtype), (origin + starts) // dtype().itemsize
        for n, register in enumerate(registers):
            if name == "ld":
                self.write(register, values[places + n])
            elif name == "st":
                values[places + n] = self.read(register, dtype)
            elif name == "atom":
                assert "add" in options
                before = []
                for place, term in zip(places, self.read(operands[2], dtype), strict=True):
                    before.append(values[place])
                    values[place] += term
                self.write(register, np.array(before))
        return None


def _elements(operand):
    return re.findall(r"[^,\s{}]+", operand)
