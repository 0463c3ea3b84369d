# cython: embedsignature.format=clinic
"""The data plane: from a user's call through matching to a ring or a socket, in one translation unit.

The GIL is the engine's lock. Code that reads a transport (`draining` is set) therefore never runs
Python code, which could switch threads or call back in. Whatever needs more becomes a Chore.
"""

include "engine/system.pxi"
include "engine/integers.pxi"
include "engine/numbering.pxi"
include "engine/handle.pxi"

# What is sent
include "engine/memory.pxi"
include "engine/layout.pxi"
include "engine/typemap.pxi"
include "engine/arrays.pxi"
include "engine/bufferspec.pxi"
include "engine/rawbuffer.pxi"
include "engine/bounds.pxi"
include "engine/overlap.pxi"
include "engine/encoder.pxi"
include "engine/decoder.pxi"
include "engine/dumper.pxi"
include "engine/pickling.pxi"
include "engine/kernels.pxi"
include "engine/operator.pxi"

# How it gets there
include "engine/peers.pxi"
include "engine/operation.pxi"
include "engine/matching.pxi"
include "engine/link.pxi"
include "engine/protocol.pxi"
include "engine/spans.pxi"
include "engine/rendezvous.pxi"
include "engine/direct.pxi"
include "engine/cells.pxi"
include "engine/segment.pxi"
include "engine/heap.pxi"
include "engine/sm.pxi"
include "engine/mailbox.pxi"
include "engine/loans.pxi"
include "engine/tcp.pxi"
include "engine/fabric.pxi"
include "engine/progress.pxi"
include "engine/lifecycle.pxi"

# Collectives
include "engine/schedule.pxi"
include "engine/movements.pxi"
include "engine/reductions.pxi"
include "engine/board.pxi"
include "engine/collectives.pxi"
include "engine/object_collectives.pxi"
include "engine/agreement.pxi"
include "engine/context_id.pxi"

# What users hold
include "engine/defaults.pxi"
include "engine/datatype.pxi"
include "engine/group.pxi"
include "engine/grid.pxi"
include "engine/status.pxi"
include "engine/request.pxi"
include "engine/comm_p2p.pxi"
include "engine/comm_collective.pxi"
include "engine/window.pxi"
