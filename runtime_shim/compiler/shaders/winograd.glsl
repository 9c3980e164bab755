// Winograd's F(4, 3): four outputs of a three-tap filter from six products.
//
// The filter and six inputs are turned into values at six points, multiplied point by point, and
// turned back. Applied down and across, a 4x4 tile of a 3x3 convolution takes 36 products for each
// pair of channels where it took 144, and each point's sum over the channels is a matrix product.
//
// The points are 0, P, -P, Q, -Q and infinity. These two round far less than 1 and 2 do.
const float P = 0.625, Q = 1.5, PP = P * P, QQ = Q * Q;

#define Six float[6]

Six filter_at_points(float g0, float g1, float g2) {
    const float BY_P = 1.0 / (2.0 * PP * (PP - QQ)), BY_Q = 1.0 / (2.0 * QQ * (QQ - PP));
    float p = (g0 + PP * g2) * BY_P, q = (g0 + QQ * g2) * BY_Q;
    return Six(g0 * (1.0 / (PP * QQ)), p + P * BY_P * g1, p - P * BY_P * g1,
               q + Q * BY_Q * g1, q - Q * BY_Q * g1, g2);
}

Six inputs_at_points(Six d) {
    float p = d[4] - QQ * d[2], p_odd = d[3] - QQ * d[1];
    float q = d[4] - PP * d[2], q_odd = d[3] - PP * d[1];
    return Six(PP * QQ * d[0] - (PP + QQ) * d[2] + d[4], p + P * p_odd, p - P * p_odd,
               q + Q * q_odd, q - Q * q_odd, PP * QQ * d[1] - (PP + QQ) * d[3] + d[5]);
}

vec4 outputs_of(Six m) {
    float p = m[1] + m[2], p_odd = P * (m[1] - m[2]), q = m[3] + m[4], q_odd = Q * (m[3] - m[4]);
    return vec4(m[0] + p + q, p_odd + q_odd, PP * p + QQ * q, PP * p_odd + QQ * q_odd + m[5]);
}
