"""Finds a miscompile of Hopper's matrix descriptors in machine code.

Where two dots read the same shared memory in different ways, ptxas 12.8 can build one descriptor from
registers that hold something else. A descriptor's high word is a constant, so following constants through
the uniform registers shows the fault.
"""

import re

from triton.tools.disasm import get_sass

# A value that came from a thread's registers, where this does not follow it.
ELSEWHERE = "elsewhere"


def _value(known, operand, offset=0):
    if match := re.fullmatch(r"UR(\d+)", operand):
        return known.get(int(match[1]) + offset)
    if operand.startswith("-UR"):
        value = _value(known, operand[1:], offset)
        return ~value if isinstance(value, int) else value
    if operand == "URZ":
        return 0
    return (int(operand, 16) >> 32 * offset) if re.fullmatch(r"-?0x\w+", operand) else None


def _sum(values):
    return None if None in values else ELSEWHERE if ELSEWHERE in values else sum(values) & 0xFFFFFFFF


def stray_descriptors(kernel):
    """The matrix instructions of a compiled kernel whose descriptors are not those that its PTX asks for."""
    wanted = {int(n) >> 32 & 0xFFFFFFFF for n in re.findall(r"-?\d{10,}", kernel.asm["ptx"])}
    known, stray = {}, []
    for name, rest in re.findall(r"\t(?:@\S+ )?(\S+) (.*);", get_sass(kernel.asm["cubin"])):
        operands = [word for word in rest.strip().split(", ") if "P" not in word]
        if descriptor := re.search(r"gdesc\[UR(\d+)\]", rest):
            words = (1, 3) if "gdesc" in operands[1] else (3,)
            if any(known.get(int(descriptor[1]) + word) not in {*wanted, ELSEWHERE} for word in words):
                stray.append(f"{name} {rest}")
        elif operands and (target := re.fullmatch(r"UR(\d+)", operands[0])):
            adds = name.startswith(("UMOV", "UIADD3"))
            # Three XORs swap two registers.
            swaps = name == "ULOP3.LUT" and all(_value(known, x) == ELSEWHERE for x in operands[1:3])
            for half in range(1 + name.endswith(".64")):
                result = _sum([_value(known, x, half) for x in operands[1:]]) if adds else None
                known[int(target[1]) + half] = ELSEWHERE if name == "R2UR" or swaps else result
    return stray
