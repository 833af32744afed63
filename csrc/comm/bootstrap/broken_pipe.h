#pragma once

namespace fsdp::detail {

/// Gloo writes to its sockets in a way that raises SIGPIPE once the peer has died, which would kill
/// the survivor without a word. After this the signal kills only if standard output or error is the
/// broken pipe. A program that handles or ignores the signal itself keeps its choice.
void survive_broken_sockets();

}  // namespace fsdp::detail
