// A failure that the C interface reports with its own status.
#pragma once

#include <stdexcept>
#include <string>
#include <system_error>

#include "holdall.h"

namespace holdall {

struct Error : std::runtime_error {
  Error(holdall_status status, const std::string& message) : std::runtime_error(message), status(status) {}

  holdall_status status;
};

inline std::string quoted(const std::string& name) { return "'" + name + "'"; }

// Of an errno, or of a read that met the file's end.
inline std::string reason(int code) { return code > 0 ? std::generic_category().message(code) : "it was cut short"; }

}  // namespace holdall
