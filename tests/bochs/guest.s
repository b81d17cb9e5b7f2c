# A boot sector that makes calls for the host. It stops in the debugger before each call and at each page fault, and
# then reads a message from the disk: a page for the next free frame, and a list of words to store.
# The addresses in capitals come from the host's script.
.intel_syntax noprefix
.code16
        cli
        xor ax, ax
        mov ds, ax
        in al, 0x92                     # the A20 line
        or al, 2
        out 0x92, al
        mov dword ptr [0x1000], 0x2003  # page tables for the first 4 MiB
        mov dword ptr [0x2000], 0x3003
        mov dword ptr [0x3000], 0x83
        mov dword ptr [0x3008], 0x200083
        mov eax, 0x1000
        mov cr3, eax
        mov eax, 0x40620                # PAE, SSE and XSAVE
        mov cr4, eax
        mov ecx, 0xC0000080             # long mode
        rdmsr
        bts eax, 8
        wrmsr
        lgdt [segments]
        mov eax, 0x80000033
        mov cr0, eax
        jmp 8:long_mode

.code64
long_mode:
        mov qword ptr [0x524], 0x7000   # faults have a stack of their own, since kernels use the red zone
        mov ax, 16
        ltr ax
        lidt [interrupts]
        xor ecx, ecx
        xor edx, edx
        mov eax, 0xE7                   # AVX-512's registers
        xsetbv
        vgf2p8affineqb xmm0, xmm0, xmm0, 0
        vmovd [GFNI_ERROR], xmm0        # 0, unless the emulator has that instruction wrong
next_call:
        mov eax, 0x1000                 # the host may have changed its pages, so the last call's tables are cleared
        mov cr3, rax
        mov edi, TABLES
        mov ecx, TABLES_SIZE / 8
        xor eax, eax
        rep stosq
        mov esp, FRAMES
        mov cr2, rsp                    # no fault is here, so it says that a call has returned
        mov dword ptr [free_frame], esp
        call receive
        mov edi, FRAMES
        call [FUNCTION]
        jmp next_call

page_fault:
        .irp register, rax, rcx, rdx, rsi, rdi
        push \register
        .endr
        call receive
        .irp register, rdi, rsi, rdx, rcx, rax
        pop \register
        .endr
        add rsp, 8
        iretq

receive:
        xchg bx, bx
        mov dx, 0x1F2                   # ATA: read 9 sectors, from the first
        mov rax, 0x20E000000009
        mov ecx, 6
1:      out dx, al
        shr rax, 8
        inc edx
        loop 1b
        mov edi, [free_frame]
        mov esi, 9
2:      mov dx, 0x1F7
        in al, dx
        and al, 0x88
        cmp al, 8
        jne 2b
        mov dx, 0x1F0
        mov ecx, 256
        rep insw
        dec esi
        jnz 2b
        lea esi, [rdi - 512]
        mov [free_frame], esi
3:      lodsq                           # an address, until one is 0
        xchg rax, rdi
        test edi, edi
        jz 4f
        movsq
        jmp 3b
4:      mov eax, TABLES
        mov cr3, rax
        ret

free_frame:     .long 0
descriptors:    .quad 0, 0x00209A0000000000, 0x0000890005000067, 0  # code, and the task's state at 0x500
segments:       .word 31
                .long descriptors
gate:           .word page_fault, 8, 0x8E01, 0, 0, 0, 0, 0
interrupts:     .word 15 * 16 - 1
                .quad gate - 14 * 16
.org 510
.word 0xAA55
