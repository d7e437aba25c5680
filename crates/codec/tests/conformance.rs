//! The codecs against vectors that compressed-tensors made.

use latentq_codec::{Format, Scalar, encode_codes};
use safetensors::SafeTensors;

#[test]
fn every_format_matches_compressed_tensors_byte_for_byte() {
    for format in Format::ALL {
        let file = std::fs::read(format!("{}/../../formats/vectors/{format}.safetensors", env!("CARGO_MANIFEST_DIR")))
            .unwrap();
        let tensors = SafeTensors::deserialize(&file).unwrap();
        let bytes = |name| tensors.tensor(name).map(|tensor| tensor.data());
        let [rows, columns] = tensors.tensor("input").unwrap().shape().try_into().unwrap();
        let layout = format.layout(columns, Scalar::Bf16);
        let codes = bytes("weight_packed").or(bytes("weight")).unwrap();
        let scales = bytes("weight_scale").unwrap();
        let divisor = bytes("weight_global_scale").map_or(1.0, |bytes| Scalar::F32.to_vec(bytes)[0]);

        let mut decoded = vec![f32::NAN; rows * columns];
        layout.decode(codes, scales, divisor, &mut decoded);
        assert_eq!(decoded, Scalar::F32.to_vec(bytes("decoded").unwrap()), "{format}");

        let (input, scale_values) = (Scalar::F32.to_vec(bytes("input").unwrap()), layout.scale.to_vec(scales));
        assert_eq!(encode_codes(format.element(), &input, &scale_values, &vec![divisor; rows]), codes, "{format}");
        assert_eq!(layout.scale.encode(&scale_values), scales, "{format}");
    }
}
