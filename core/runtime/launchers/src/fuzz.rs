//! Fuzz targets. Each feeds arbitrary bytes to a parser, and panics if it accepts invalid input.

use oxccl_bootstrap::IdCipher;

use crate::{
    pmi::read_reply,
    slurm::first_host,
    torchrun::{length_prefixed, read_length_prefixed},
};

/// Fuzzes PMI replies. A field must be one word of a complete line, because it is copied into the
/// next command.
pub fn fuzz_pmi_reply(bytes: &[u8]) {
    for field_name in ["cmd", "kvsname", "value"] {
        let Ok(found) = read_reply(bytes, "get", field_name) else { continue };
        let text = String::from_utf8_lossy(bytes);
        let (line, _) = text.split_once('\n').expect("a reply is a whole line");
        let expected = format!("{field_name}={found}");
        assert!(line.split_whitespace().any(|word| word == expected));
    }
}

/// Fuzzes Slurm host lists. The first host must be one plain name.
pub fn fuzz_slurm_hosts(bytes: &[u8]) {
    let Ok(list) = str::from_utf8(bytes) else { return };
    let host = first_host(list);
    assert!(host.len() <= list.len() && !host.contains(['[', ']', ',']));
}

/// Fuzzes encrypted ids. Only data that was sealed with the same key may open, and it must
/// round-trip.
pub fn fuzz_sealed_id(bytes: &[u8]) {
    let cipher = IdCipher::new([1; 32]);
    assert_eq!(cipher.open(bytes), None);
    let sealed = cipher.seal(bytes).expect("a nonce can be drawn");
    assert_eq!(cipher.open(&sealed).as_deref(), Some(bytes));
    assert_eq!(IdCipher::new([2; 32]).open(&sealed), None);
}

/// Fuzzes values from torchrun's store. A value is read completely or not at all.
pub fn fuzz_torch_store(bytes: &[u8]) {
    if let Ok(value) = read_length_prefixed(bytes) {
        assert!(bytes.starts_with(&length_prefixed(&value)));
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #[test]
        fn damaged_pmi_replies(reply in "((cmd|rc|kvsname|value)=?[01aé=]{0,3}[ \t\n]?){0,6}") {
            fuzz_pmi_reply(reply.as_bytes());
        }

        #[test]
        fn a_pmi_reply_counts_only_if_its_code_is_zero(value in "[0-9a-f]{256}", code in -1..2_i32) {
            let reply = format!("cmd=get_result rc={code} msg=text value={value}\n");
            let found = read_reply(reply.as_bytes(), "get", "value").ok();
            prop_assert_eq!(found, (code == 0).then_some(value));
        }

        #[test]
        fn damaged_host_lists(list in r"[né01,\[\]\-]{0,20}") {
            fuzz_slurm_hosts(list.as_bytes());
        }

        #[test]
        fn the_first_host_takes_the_first_number_of_each_range(
            parts in vec(("[a-z.-]{1,4}", "[0-9]{1,3}", "([,-][0-9]{1,3}){0,3}"), 1..4),
            others in r"(,[a-z]{1,3}(\[1-4\])?){0,2}",
        ) {
            let mut list = String::new();
            let mut first = String::new();
            for (text, number, rest) in parts {
                list += &format!("{text}[{number}{rest}]");
                first += &format!("{text}{number}");
            }
            prop_assert_eq!(first_host(&(list + &others)), first);
        }

        #[test]
        fn arbitrary_ids(bytes in vec(any::<u8>(), 0..200)) {
            fuzz_sealed_id(&bytes);
        }

        #[test]
        fn values_with_any_length_in_front(
            length in prop_oneof![0..1500_u64, any::<u64>()],
            bytes in vec(any::<u8>(), 0..1500),
        ) {
            fuzz_torch_store(&[&length.to_ne_bytes()[..], &bytes[..]].concat());
        }

        #[test]
        fn a_value_reads_back(value in vec(any::<u8>(), 0..200)) {
            prop_assert_eq!(read_length_prefixed(&length_prefixed(&value)[..]).ok(), Some(value));
        }
    }
}
