// The reference that the other tests compare with uses these conversions, so they are held against the formats' own
// definitions here.
#include "kernel/float16.hpp"

#include <gtest/gtest.h>

#include <cmath>

namespace peerheap::kernel {
namespace {

template <class T>
class Float16Formats : public testing::Test {
 protected:
  static constexpr int mantissa_bits = std::is_same_v<T, Float16> ? 10 : 7;
  static constexpr int bias = (1 << (14 - mantissa_bits)) - 1;
  static constexpr std::uint32_t infinity = 0x7FFF >> mantissa_bits << mantissa_bits;

  /// Infinity counts as the next power of two, as it does in rounding.
  static double value_of(std::uint32_t bits) {
    const int exponent = static_cast<int>(bits >> mantissa_bits);
    const std::uint32_t mantissa = (bits % (1 << mantissa_bits)) + (exponent != 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }
};

using Formats = testing::Types<Float16, BFloat16>;
TYPED_TEST_SUITE(Float16Formats, Formats);

TYPED_TEST(Float16Formats, WidenEveryPattern) {
  for (std::uint32_t bits = 0; bits < 0x8000; ++bits) {
    const float positive = widen(TypeParam{static_cast<std::uint16_t>(bits)});
    const float negative = widen(TypeParam{static_cast<std::uint16_t>(bits | 0x8000)});
    if (bits > this->infinity) {
      ASSERT_TRUE(std::isnan(positive) && std::isnan(negative) &&
                  (narrow<TypeParam>(negative) & 0x7FFF) > this->infinity)
          << bits;
    } else {
      ASSERT_EQ(positive, bits == this->infinity ? INFINITY : this->value_of(bits)) << bits;
      ASSERT_TRUE(negative == -positive && std::signbit(negative)) << bits;
      ASSERT_EQ(narrow<TypeParam>(negative), bits | 0x8000);
    }
  }
}

TYPED_TEST(Float16Formats, RoundToNearestEvenBetweenEveryPairOfValues) {
  for (std::uint32_t bits = 0; bits < this->infinity; ++bits) {
    const auto middle = static_cast<float>((this->value_of(bits) + this->value_of(bits + 1)) / 2);
    ASSERT_EQ(narrow<TypeParam>(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow<TypeParam>(middle), bits + (bits % 2));
    ASSERT_EQ(narrow<TypeParam>(std::nextafter(middle, INFINITY)), bits + 1);
  }
  EXPECT_EQ(narrow<TypeParam>(3.4e38F), this->infinity);
}

}  // namespace
}  // namespace peerheap::kernel
