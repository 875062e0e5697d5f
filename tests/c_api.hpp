#pragma once

#include <gmock/gmock.h>

#include "peerheap/peerheap.h"

namespace peerheap::test {

inline testing::AssertionResult succeeds(peerheap_status status) {
  if (status == PEERHEAP_SUCCESS) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << peerheap_last_error()->message;
}

inline void expect_failure(peerheap_status status, peerheap_status expected, const std::string& phrase) {
  EXPECT_EQ(status, expected) << phrase;
  EXPECT_EQ(peerheap_last_error()->status, expected) << phrase;
  EXPECT_THAT(peerheap_last_error()->message, testing::HasSubstr(phrase));
}

}  // namespace peerheap::test
