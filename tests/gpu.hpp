#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <string_view>

namespace attn {

/// For a fixture's SetUp. Under `scripts/test --gpu` the test fails instead.
inline void skip_for_lack_of_gpu() {
  const char* required = std::getenv("ATTN_CHECK_REQUIRE_GPU");
  ASSERT_FALSE(required != nullptr && std::string_view(required) == "1") << "no GPU";
  GTEST_SKIP() << "no GPU";
}

}  // namespace attn
