"""What the compilers made of a kernel, read with the tools that come with Triton."""

import re
import subprocess
import tempfile
from pathlib import Path

INSTRUCTION = re.compile(r"/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)")
BRANCH = re.compile(r"BRA[^`\n]*`\((\.L_x_\d+)\)")


def _run(tool, option, kernel):
    import triton

    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [getattr(triton.knobs.nvidia, tool).path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def registers_and_spilled_bytes(kernel):
    return re.search(r"REG:(\d+) STACK:(\d+)", _run("cuobjdump", "-res-usage", kernel)).groups()


def inner_loop(kernel):
    """The instructions of the loop that uses the tensor cores."""
    code, loops = _run("nvdisasm", "--print-code", kernel), []
    code = code[: code.rindex("EXIT")]  # what follows is seldom run, and jumps back into the loop
    for branch in BRANCH.finditer(code):
        instructions = INSTRUCTION.findall(code[code.find(f"{branch[1]}:") : branch.end()])  # none if it jumps ahead
        if any("MMA" in instruction for instruction in instructions):
            loops.append(instructions)
    return max(loops, key=len)


def loop_in_triton(kernel):
    """The text of a kernel's one loop, once Triton has chosen its layouts."""
    (loop,) = re.finditer(r"^( +)[^\n]*scf\.for .*?^\1}", kernel.asm["ttgir"], re.MULTILINE | re.DOTALL)
    return loop[0]
