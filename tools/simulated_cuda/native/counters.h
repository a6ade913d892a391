// Totals for the whole process, which counters.py reads.
#pragma once

#include <map>
#include <sstream>

#include "device.h"

namespace simulated {

inline auto& totals = *new std::map<std::string, int64_t>;

inline void count(const std::string& name, int64_t amount = 1) {
  Lock lock(state_mutex);
  totals[name] += amount;
}

inline std::string totals_as_lines() {
  Lock lock(state_mutex);
  std::ostringstream lines;
  for (const auto& [name, total] : totals) lines << name << '=' << total << '\n';
  return lines.str();
}

}  // namespace simulated
