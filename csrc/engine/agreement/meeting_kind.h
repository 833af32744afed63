#pragma once

namespace fsdp::detail {

/// What a rank has come to a meeting for, where the other ranks act on that. A rank that has
/// reached the end of `fsdp::join` goes by it to take part in the others' meetings.
enum class MeetingKind : char {
  StartBackward = 's',
  FinishBackward = 'f',
  Recover = 'r',    ///< From a backward that threw.
  AllReduce = 'a',  ///< A rank that has joined can answer it with a value that changes nothing.
  Proposal = 'p',   ///< The rank can do without the meeting, if the others don't come to it too.
  Other = 'c',      ///< A rank that has joined answers it by running its step callback.
  Joined = 'e',     ///< The rank only serves the others, and so disagrees with none.
  LeftJoin = 'o',   ///< The rank has left `fsdp::join` by an exception.
};

}  // namespace fsdp::detail
