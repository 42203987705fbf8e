// The kernels of probes.py. Each is built alone, so that a device needs only what that one uses.

#ifdef ADD
kernel void probe(global uchar *bytes) { bytes[get_global_id(0)] += ADD; }
#endif

// Copies an image of any format, and shows what it read.
#ifdef TEXELS
#define MOVE(type, read, write) { \
    const type texel = read(source, at); \
    write(target, at, texel); \
    seen[at.y * get_global_size(0) + at.x] = convert_float4(texel); }

kernel void probe(read_only image2d_t source, write_only image2d_t target, global float4 *seen,
                  char access) {
    const int2 at = (int2)(get_global_id(0), get_global_id(1));
    if (access == 'f') MOVE(float4, read_imagef, write_imagef)
    else if (access == 'i') MOVE(int4, read_imagei, write_imagei)
    else MOVE(uint4, read_imageui, write_imageui)
}
#endif

// Copies an image of each kind. They are one kernel, as some drivers compile each one apart.
#ifdef KINDS
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable
kernel void probe(read_only image2d_t flat, write_only image2d_t to_flat,
                  read_only image3d_t volume, write_only image3d_t to_volume,
                  read_only image2d_array_t layers, write_only image2d_array_t to_layers) {
    const int4 at = (int4)(get_global_id(0), get_global_id(1), get_global_id(2), 0);
    if (at.z == 0) write_imageui(to_flat, at.xy, read_imageui(flat, at.xy));
    write_imageui(to_volume, at, read_imageui(volume, at));
    write_imageui(to_layers, at, read_imageui(layers, at));
}
#endif
