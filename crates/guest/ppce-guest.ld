/* The layout of a Solo5 image: linked at 1 MiB, no page both writable and executable, and each
   note in a segment of its own. */
ENTRY(_start)

PHDRS {
    text PT_LOAD FLAGS(5);
    rodata PT_LOAD FLAGS(4);
    data PT_LOAD FLAGS(6);
    abi PT_NOTE;
    manifest PT_NOTE;
}

SECTIONS {
    . = 0x100000;
    .text : { *(.text .text.*) } :text

    . = ALIGN(4096);
    .note.solo5.abi : { KEEP(*(.note.solo5.abi)) } :rodata :abi
    .note.solo5.manifest : { KEEP(*(.note.solo5.manifest)) } :rodata :manifest
    .rodata : { *(.rodata .rodata.* .data.rel.ro .data.rel.ro.*) } :rodata
    .got : { *(.got .got.*) } :rodata

    . = ALIGN(4096);
    /* Solo5 skips a segment with nothing in the file, and would then put the heap over .bss. */
    .data : { QUAD(0) *(.data .data.*) } :data
    .bss : { *(.bss .bss.* COMMON) } :data

    /DISCARD/ : { *(.eh_frame .eh_frame_hdr .gcc_except_table* .note.gnu.* .comment) }
}
