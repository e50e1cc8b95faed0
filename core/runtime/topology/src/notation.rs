//! Parsers for the notations that sysfs and topology files share.

/// Normalises a PCI address, `domain:bus:device.function`, to the spelling in sysfs.
pub(crate) fn bus_id(text: &str) -> Option<String> {
    let (domain, rest) = text.split_once(':')?;
    let (bus, rest) = rest.split_once(':')?;
    let (device, function) = rest.split_once('.')?;
    let [domain, bus, device, function] =
        [domain, bus, device, function].map(|part| u32::from_str_radix(part, 16).ok());
    Some(format!("{:04x}:{:02x}:{:02x}.{:x}", domain?, bus?, device?, function?))
}

/// Parses a hexadecimal core mask, which commas may group, into one bit per core, lowest first.
pub(crate) fn core_mask(text: &str) -> Option<Vec<u8>> {
    let digits = text.trim().chars().rev().filter(|&c| c != ',');
    let digits: Vec<u8> = digits.map(|c| Some(c.to_digit(16)? as u8)).collect::<Option<_>>()?;
    Some(digits.chunks(2).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 4).collect())
}
