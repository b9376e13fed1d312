struct __nv_bfloat16 {
  unsigned short bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float x) {
    unsigned wide;
    memcpy(&wide, &x, 4);
    bits = x != x ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return __int_as_float((unsigned)bits << 16); }
};
ROUNDED_ARITHMETIC(__nv_bfloat16)
