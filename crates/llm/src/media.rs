//! Attachments, checked and fitted to what the model takes, so that none can spoil a conversation for good.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Cursor;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use image::codecs::jpeg::JpegEncoder;
use image::{DynamicImage, ImageDecoder, ImageFormat, ImageReader};

use crate::{Api, Message, ModelConfig, Part, family, lock};

/// Anthropic's limit for requests with many images; the others scale larger ones down.
const MAX_SIDE: u32 = 2000;
const MAX_IMAGE_BYTES: usize = 1 << 20;
/// For one request, in base64. Providers refuse requests above 20 to 32 MB.
const MAX_TOTAL_BYTES: usize = 18 << 20;
const MAX_COUNT: usize = 90;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Image,
    Audio,
    Pdf,
    Video,
}

#[derive(Clone)]
pub enum Fitted {
    /// `base64` is set if it differs from the original.
    Media {
        kind: Kind,
        mime: &'static str,
        base64: Option<Arc<str>>,
    },
    Note(Arc<str>),
}

/// Remembers each verdict, so that an attachment is decoded once and is the same in every request.
pub struct Attachments {
    accepted: Vec<Kind>,
    known: Mutex<HashMap<u64, Fitted>>,
}

impl Attachments {
    pub fn new(config: &ModelConfig) -> Self {
        let (name, set) = (config.model.to_lowercase(), config.generation.modalities);
        let chat = config.api == Api::Chat;
        let kinds = [
            (Kind::Image, set.image.unwrap_or(family::sees_images(&name))),
            (Kind::Pdf, set.pdf.unwrap_or(family::reads_pdf(&name))),
            (Kind::Audio, chat && set.audio.unwrap_or(family::hears_audio(&name))),
            (Kind::Video, chat && set.video.unwrap_or(false)),
        ];
        let accepted = kinds.into_iter().filter_map(|(kind, accepted)| accepted.then_some(kind)).collect();
        Self { accepted, known: Mutex::default() }
    }

    /// What to send for each attachment of `messages`, in order, with its key for [`Self::reject`].
    pub async fn fit(&self, messages: &[Message]) -> Vec<(u64, Fitted)> {
        let mut all = Vec::new();
        let (mut oldest, mut total, mut count, mut sizes) = (0, 0, 0, Vec::new());
        for part in messages.iter().flat_map(parts) {
            let Part::Media { mime, base64 } = part else { continue };
            let mut hasher = DefaultHasher::new();
            (mime, base64).hash(&mut hasher);
            let key = hasher.finish();
            let known = lock(&self.known).get(&key).cloned();
            let fitted = match known {
                Some(fitted) => fitted,
                None => {
                    let (claimed, base64, accepted) = (mime.clone(), base64.clone(), self.accepted.clone());
                    let checked = tokio::task::spawn_blocking(move || check(&claimed, &base64, &accepted)).await;
                    let fitted = checked.unwrap_or(Err("it is damaged")).unwrap_or_else(|reason| {
                        let mime = qwen_platform::text::summary(mime, 80);
                        Fitted::Note(format!("[An attachment ({mime}) is not shown: {reason}.]").into())
                    });
                    lock(&self.known).insert(key, fitted.clone());
                    fitted
                }
            };
            if let Fitted::Media { base64: changed, .. } = &fitted {
                let size = changed.as_deref().unwrap_or(base64).len();
                sizes.push((all.len(), size));
                (total, count) = (total + size, count + 1);
            }
            all.push((key, fitted));
            // Dropping half at once spoils the provider's prompt cache once, not on every turn.
            if total > MAX_TOTAL_BYTES || count > MAX_COUNT {
                while count > 1 && (total > MAX_TOTAL_BYTES / 2 || count > MAX_COUNT / 2) {
                    let (place, size) = sizes[oldest];
                    all[place].1 = Fitted::Note("[An older attachment is no longer shown.]".into());
                    (oldest, total, count) = (oldest + 1, total - size, count - 1);
                }
            }
        }
        all
    }

    pub fn reject(&self, key: u64) {
        lock(&self.known).insert(key, refused());
    }
}

pub fn refused() -> Fitted {
    Fitted::Note("[An attachment is not shown: the model's server refused it.]".into())
}

fn parts(message: &Message) -> &[Part] {
    match message {
        Message::User { parts } | Message::Tool { parts, .. } => parts,
        Message::Assistant(_) => &[],
    }
}

/// Goes by the bytes, since the claimed type is often wrong.
fn check(claimed: &str, base64: &str, accepted: &[Kind]) -> Result<Fitted, &'static str> {
    let bare = base64.split_once(";base64,").map_or(base64, |(_, bare)| bare).replace(['\r', '\n', ' '], "");
    let bytes = BASE64_STANDARD.decode(&bare).map_err(|_| "it is not valid base64")?;
    let format = image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled);
    let (kind, mime) = match (format, &bytes[..]) {
        (Some(format), _) => (Kind::Image, format.to_mime_type()),
        (_, [b'%', b'P', b'D', b'F', ..]) => (Kind::Pdf, "application/pdf"),
        (_, [b'R', b'I', b'F', b'F', _, _, _, _, b'W', b'A', b'V', b'E', ..]) => (Kind::Audio, "audio/wav"),
        (_, [b'I', b'D', b'3', ..] | [0xff, 0xe0..=0xff, ..]) => (Kind::Audio, "audio/mp3"),
        _ if claimed == "video/mp4" => (Kind::Video, "video/mp4"),
        _ => return Err("it is in no format that models read"),
    };
    if !accepted.contains(&kind) {
        return Err("this model does not take that kind of input");
    }
    if let Some(format) = format
        && let Some((format, smaller)) = shrink(&bytes, format).map_err(|_| "it is damaged or too large to decode")?
    {
        return Ok(Fitted::Media {
            kind,
            mime: format.to_mime_type(),
            base64: Some(BASE64_STANDARD.encode(smaller).into()),
        });
    }
    if bare.len() > MAX_TOTAL_BYTES {
        return Err("it is larger than 13 MiB");
    }
    Ok(Fitted::Media { kind, mime, base64: (bare != base64).then(|| bare.into()) })
}

/// A smaller PNG or JPEG, unless the image is fine as it is. Not every server reads GIF and WebP.
fn shrink(bytes: &[u8], format: ImageFormat) -> image::ImageResult<Option<(ImageFormat, Vec<u8>)>> {
    let reader = || ImageReader::with_format(Cursor::new(bytes), format);
    let mut image: DynamicImage = reader().decode()?;
    let fits = image.width().max(image.height()) <= MAX_SIDE;
    if fits && bytes.len() <= MAX_IMAGE_BYTES && matches!(format, ImageFormat::Png | ImageFormat::Jpeg) {
        return Ok(None);
    }
    if !fits {
        image = image.thumbnail(MAX_SIDE, MAX_SIDE);
    }
    image.apply_orientation(reader().into_decoder()?.orientation()?);
    let mut encoded = Vec::new();
    if format != ImageFormat::Jpeg {
        image.write_to(Cursor::new(&mut encoded), ImageFormat::Png)?;
        if encoded.len() <= MAX_IMAGE_BYTES {
            return Ok(Some((ImageFormat::Png, encoded)));
        }
        encoded.clear();
    }
    image.into_rgb8().write_with_encoder(JpegEncoder::new_with_quality(&mut encoded, 80))?;
    Ok(Some((ImageFormat::Jpeg, encoded)))
}
