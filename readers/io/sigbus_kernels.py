"""The SIGBUS handler, as native code that calls only `mmap`, `sigaction` and `raise`. `sigbus.py` explains its job.

It is LLVM IR and not a Numba function, because loading a small model maps a file and need not import Numba, which
takes many times as long. Importing this module compiles it, so that happens once, and no fork lands in the middle.
"""

import mmap
import signal

import llvmlite.binding as llvm

_MAP_FIXED = 0x10

_SOURCE = f"""
%Info = type {{ i32, i32, i32, i64 }}  ; the start of siginfo_t: si_signo, si_errno, si_code, si_addr
%Slot = type {{ i64, i64, i64 }}  ; a mapping's start, its size (0: the slot is free), and its number of faults

@slots = global %Slot* null
@slot_count = global i64 0
@faults = global i64 0  ; in all mappings
@previous = global i64* null  ; the struct sigaction that this handler replaced

declare i64 @mmap(i64, i64, i32, i32, i32, i64)
declare i32 @sigaction(i32, i64*, i64*)
declare i32 @raise(i32)

define void @handle(i32 %signal, %Info* %info, i8* %context) {{
entry:
  %code_at = getelementptr %Info, %Info* %info, i32 0, i32 2
  %address_at = getelementptr %Info, %Info* %info, i32 0, i32 3
  %code = load i32, i32* %code_at
  %address = load i64, i64* %address_at
  %slots = load %Slot*, %Slot** @slots
  %count = load i64, i64* @slot_count
  %sent = icmp sle i32 %code, 0  ; by `kill`, so it has no address
  br i1 %sent, label %forward, label %search

search:  ; Another thread may be reusing a slot, so its size counts only if its start is the same before and after.
  %i = phi i64 [0, %entry], [%next, %advance]
  %start_at = getelementptr %Slot, %Slot* %slots, i64 %i, i32 0
  %size_at = getelementptr %Slot, %Slot* %slots, i64 %i, i32 1
  %start = load atomic i64, i64* %start_at acquire, align 8
  %size = load atomic i64, i64* %size_at acquire, align 8
  %start_after = load atomic i64, i64* %start_at acquire, align 8
  %stable = icmp eq i64 %start, %start_after
  %offset = sub i64 %address, %start
  %inside = icmp ult i64 %offset, %size
  %found = and i1 %stable, %inside
  br i1 %found, label %replace, label %advance

advance:
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %search, label %forward

replace:  ; The fault is counted first, so a thread that reads the zeros also sees the count.
  %faults_at = getelementptr %Slot, %Slot* %slots, i64 %i, i32 2
  %total = atomicrmw add i64* @faults, i64 1 seq_cst
  %own = atomicrmw add i64* %faults_at, i64 1 seq_cst
  %zeros = call i64 @mmap(i64 %start, i64 %size, i32 {mmap.PROT_READ},
                          i32 {mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED}, i32 -1, i64 0)
  %replaced = icmp eq i64 %zeros, %start
  br i1 %replaced, label %done, label %forward

forward:  ; Restores the previous handler, which gets the signal when the faulting instruction is run again.
  %previous = load i64*, i64** @previous
  %restored = call i32 @sigaction(i32 %signal, i64* %previous, i64* null)
  store i64 {int(signal.SIG_DFL)}, i64* %previous  ; in case that handler passes the signal back to this one
  br i1 %sent, label %resend, label %done

resend:
  %raised = call i32 @raise(i32 %signal)
  br label %done

done:
  ret void
}}
"""


def _compile() -> tuple[int, dict[str, int]]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    context = llvm.create_context()  # Numba may be using the global one in another thread
    module = llvm.parse_assembly(_SOURCE, context)
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    handler = engine.get_function_address("handle")
    variables = {name: engine.get_global_value_address(name) for name in ("slots", "slot_count", "faults", "previous")}
    for owner in (module, engine, context):
        owner.detach()  # never freed, since threads may still be reading while Python exits
    return handler, variables


HANDLER, VARIABLES = _compile()  # the addresses of the function, and of its 64-bit globals by name
