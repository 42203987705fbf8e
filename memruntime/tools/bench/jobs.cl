// The kernels of the benchmark: the caller's own in the launch rows, and what a pyopencl user
// writes where the driver has no copy that fits.

kernel void scale(global const float *source, global float *destination, float factor, int count) {
    int i = get_global_id(0);
    if (i < count) destination[i] = source[i] * factor;
}

kernel void twice(global const float *source, global float *destination) {
    destination[get_global_id(0)] = source[get_global_id(0)] * 2;
}

kernel void twice_from(global const float *source, global float *destination, int start) {
    destination[get_global_id(0)] = source[start + get_global_id(0)] * 2;
}

kernel void gather(global const float *source, global float *destination, int start, int step) {
    int i = get_global_id(0);
    destination[i] = source[start + i * step];
}

kernel void scatter_value(global float *destination, float value, int step) {
    destination[get_global_id(0) * step] = value;
}

kernel void to_float(global const uchar *source, global float *destination, float factor, float bias) {
    int i = get_global_id(0);
    destination[i] = source[i] * factor + bias;
}

kernel void widen_bfloat(global const ushort *source, global uint *destination) {
    int i = get_global_id(0);
    destination[i] = (uint)source[i] << 16;
}

// A chain of `turns` multiplications by one, which takes time and changes nothing.
kernel void linger(global const float *source, global float *destination, float one, int turns) {
    float value = source[get_global_id(0)];
    for (int turn = 0; turn < turns; turn++) value *= one;
    destination[get_global_id(0)] = value * 2;
}

kernel void copy_words(global const uint4 *source, global uint4 *destination) {
    destination[get_global_id(0)] = source[get_global_id(0)];
}

kernel void place(global const float4 *source, global float4 *destination, int start, int run, int pitch) {
    uint i = get_global_id(0);
    destination[start + i / run * pitch + i % run] = source[i];
}

kernel void crop(global const float *source, global float *destination, int start, int pitch) {
    int x = get_global_id(0), y = get_global_id(1);
    destination[y * get_global_size(0) + x] = source[start + y * pitch + x];
}

#define TILE 16

kernel void transpose(global const float *source, global float *destination, int height, int width) {
    local float tile[TILE][TILE + 1];
    int x = get_local_id(0), y = get_local_id(1);
    int left = get_group_id(0) * TILE, top = get_group_id(1) * TILE;
    if (top + y < height && left + x < width) tile[y][x] = source[(top + y) * width + left + x];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (left + y < width && top + x < height) destination[(left + y) * height + top + x] = tile[x][y];
}

kernel void mark_buffer(global float4 *pixels, float value) { pixels[0] = (float4)(value); }

kernel void probe_buffer(global const float4 *pixels, global float4 *corners, int width, int height) {
    corners[0] = pixels[0];
    corners[1] = pixels[width * height - 1];
}

#ifdef __IMAGE_SUPPORT__

kernel void mark_texture(write_only image2d_t image, float value) {
    write_imagef(image, (int2)(0, 0), (float4)(value));
}

kernel void probe_texture(read_only image2d_t image, global float4 *corners, int width, int height) {
    corners[0] = read_imagef(image, (int2)(0, 0));
    corners[1] = read_imagef(image, (int2)(width - 1, height - 1));
}

kernel void scale_image(read_only image2d_t source, write_only image2d_t destination, float factor) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(destination, at, read_imagef(source, at) * factor);
}

kernel void fill_image(write_only image2d_t image, float value) {
    write_imagef(image, (int2)(get_global_id(0), get_global_id(1)), (float4)(value));
}

kernel void move_image(read_only image2d_t source, write_only image2d_t destination, int left, int top) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(destination, at + (int2)(left, top), read_imagef(source, at));
}

kernel void rgba_to_image(global const float4 *source, write_only image2d_t destination) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    write_imagef(destination, at, source[at.y * get_global_size(0) + at.x]);
}

kernel void rgba_from_image(read_only image2d_t source, global float4 *destination) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    destination[at.y * get_global_size(0) + at.x] = read_imagef(source, at);
}

#define VOXEL (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0)
#define INDEX(at) ((at.z * get_global_size(1) + at.y) * get_global_size(0) + at.x)

kernel void volume_from_image(read_only image3d_t source, global float *destination) {
    int4 at = VOXEL;
    destination[INDEX(at)] = read_imagef(source, at).x;
}

#ifdef cl_khr_3d_image_writes
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
kernel void volume_to_image(global const float *source, write_only image3d_t destination) {
    int4 at = VOXEL;
    write_imagef(destination, at, (float4)(source[INDEX(at)]));
}
#endif

kernel void rgb_to_image(global const uchar *source, write_only image2d_t destination) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    uchar3 pixel = vload3(at.y * get_global_size(0) + at.x, source);
    write_imageui(destination, at, (uint4)(convert_uint3(pixel), 1));
}

kernel void rgb_from_image(read_only image2d_t source, global uchar *destination) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    uchar3 pixel = convert_uchar3(read_imageui(source, at).xyz);
    vstore3(pixel, at.y * get_global_size(0) + at.x, destination);
}

kernel void first_channel(read_only image2d_t source, global float *destination) {
    int2 at = (int2)(get_global_id(0), get_global_id(1));
    destination[at.y * get_global_size(0) + at.x] = read_imagef(source, at).x;
}

kernel void pack(global const float *planes, write_only image2d_t blocked, int channels, int height) {
    int x = get_global_id(0), row = get_global_id(1), width = get_global_size(0);
    int first = row / height * 4, remaining = channels - first, plane = height * width;
    global const float *at = planes + first * plane + row % height * width + x;
    float4 texel = (float4)(at[0], remaining > 1 ? at[plane] : 0, remaining > 2 ? at[2 * plane] : 0,
                            remaining > 3 ? at[3 * plane] : 0);
    write_imagef(blocked, (int2)(x, row), texel);
}

kernel void unpack(read_only image2d_t blocked, global float *planes, int channels, int height) {
    int x = get_global_id(0), row = get_global_id(1), width = get_global_size(0);
    int first = row / height * 4, remaining = channels - first, plane = height * width;
    global float *at = planes + first * plane + row % height * width + x;
    float4 texel = read_imagef(blocked, (int2)(x, row));
    at[0] = texel.x;
    if (remaining > 1) at[plane] = texel.y;
    if (remaining > 2) at[2 * plane] = texel.z;
    if (remaining > 3) at[3 * plane] = texel.w;
}

constant sampler_t BILINEAR = CLK_NORMALIZED_COORDS_FALSE | CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_LINEAR;

kernel void resize_rgb(read_only image2d_t photo, global float *destination) {
    int x = get_global_id(0), y = get_global_id(1), width = get_global_size(0);
    float2 step = convert_float2(get_image_dim(photo)) / (float2)(width, get_global_size(1));
    float4 pixel = read_imagef(photo, BILINEAR, (float2)(x + 0.5f, y + 0.5f) * step);
    vstore3(pixel.xyz, y * width + x, destination);
}

#endif
