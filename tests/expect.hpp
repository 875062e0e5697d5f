#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <initializer_list>
#include <string>

#include "peerheap/errors.hpp"

namespace peerheap::test {

/// Expects `action` to throw an E whose message holds all of `phrases`, and returns it.
template <class E, class Action>
E expect_error(const Action& action, std::initializer_list<std::string> phrases = {}) {
  try {
    action();
    ADD_FAILURE() << "nothing was thrown; expected " << testing::PrintToString(std::vector(phrases));
  } catch (const E& error) {
    for (const std::string& phrase : phrases) EXPECT_THAT(error.what(), testing::HasSubstr(phrase));
    return error;
  }
  return E("nothing was thrown");
}

}  // namespace peerheap::test
