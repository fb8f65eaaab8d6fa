//! The parts of a message: text, and images and files as data, URLs or file ids.

use base64::prelude::{BASE64_STANDARD, Engine};
use data_url::{DataUrl, forgiving_base64};
use moorage_protocol::failure::Failure;
use moorage_protocol::turn::Part;
use serde::Deserialize;
use utoipa::ToSchema;

use super::messages::Place;
use super::{missing, quote, unsupported};
use crate::files::MAX_NAME_BYTES;
use crate::session::{file_part, image_type};

const MAX_URL_BYTES: usize = 16 << 10;

#[derive(Clone, Default, Deserialize, ToSchema)]
#[serde(expecting = "a content part")]
pub struct ContentPart {
    /// `text`, `image_url` or `file`; `input_text`, `input_image` or `input_file`; `output_text` or `refusal`.
    #[serde(rename = "type", default)]
    #[schema(example = "text")]
    kind: String,
    text: Option<String>,
    refusal: Option<String>,
    #[schema(inline)]
    image_url: Option<ImageUrl>,
    #[schema(inline)]
    file: Option<File>,
    filename: Option<String>,
    file_data: Option<String>,
    file_id: Option<String>,
    file_url: Option<String>,
}

/// An HTTP, HTTPS or data URL.
#[derive(Clone, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a URL, or an object with one in `url`")]
enum ImageUrl {
    Bare(String),
    Wrapped { url: String },
}

#[derive(Clone, Deserialize, ToSchema)]
struct File {
    filename: Option<String>,
    /// A file of any type, as a data URL or bare base64.
    file_data: Option<String>,
    file_id: Option<String>,
}

impl From<String> for ContentPart {
    fn from(text: String) -> Self {
        Self { kind: "text".into(), text: Some(text), ..Self::default() }
    }
}

pub fn parts(content: Vec<ContentPart>, at: Place) -> Result<Vec<Part>, Failure> {
    let read = |(index, part): (usize, ContentPart)| part.read(&|name| at(&format!("[{index}].{name}"))).transpose();
    content.into_iter().enumerate().filter_map(read).collect()
}

impl ContentPart {
    fn read(self, at: Place) -> Result<Option<Part>, Failure> {
        let part = match self.kind.as_str() {
            // The parts of a `shell_call_output` have no type, but they are never read.
            "" => return Err(missing(at("type"))),
            "text" | "input_text" | "output_text" => Part::text(self.text.ok_or_else(|| missing(at("text")))?),
            "refusal" => Part::text(self.refusal.unwrap_or_default()),
            "reasoning" | "thinking" | "redacted_thinking" => return Ok(None),
            "image_url" | "input_image" => {
                let url = self.image_url.map(|(ImageUrl::Bare(url) | ImageUrl::Wrapped { url })| url);
                image(Source::read([("image_url", url), ("file_id", self.file_id)], at)?, at)?
            }
            "file" | "input_file" => match self.file {
                Some(File { filename, file_data, file_id }) => {
                    let at: Place = &|name| at(&format!("file.{name}"));
                    file(filename, Source::read([("file_data", file_data), ("file_id", file_id)], at)?, at)?
                }
                None => {
                    let fields =
                        [("file_data", self.file_data), ("file_url", self.file_url), ("file_id", self.file_id)];
                    file(self.filename, Source::read(fields, at)?, at)?
                }
            },
            other => {
                let message =
                    format!("Content of type {} is not supported, only text, images and files.", quote(other));
                return Err(unsupported(at("type"), message));
            }
        };
        Ok(Some(part))
    }
}

enum Source {
    /// The bytes, and the subtype that a data URL declares.
    Data(Vec<u8>, Option<String>),
    /// A URL or a file id.
    Reference(String),
}

impl Source {
    /// Reads the first of the fields that has a value.
    fn read<const N: usize>(fields: [(&str, Option<String>); N], at: Place) -> Result<Self, Failure> {
        let usual = fields[0].0;
        let given = fields.into_iter().find_map(|(name, text)| Some((name, text.filter(|text| !text.is_empty())?)));
        let (name, text) = given.ok_or_else(|| missing(at(usual)))?;
        let invalid = |fault: &str| Failure::invalid(at(name), format!("`{}` {fault}.", at(name)));
        let not_base64 = |cause| invalid(&format!("is not valid base64: {cause}"));
        if let Ok(url) = DataUrl::process(&text) {
            let subtype = url.mime_type().subtype.clone();
            // A client sends each image again with every turn, and the strict decoder is several times faster.
            let body = text.split_once(',').filter(|(head, _)| head.ends_with(";base64"));
            let bytes = match body.and_then(|(_, body)| BASE64_STANDARD.decode(body).ok()) {
                Some(bytes) => bytes,
                None => url.decode_to_vec().map_err(not_base64)?.0,
            };
            return Ok(Self::Data(bytes, Some(subtype)));
        }
        let scheme = text.trim_start().split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
        match (name, scheme.as_deref()) {
            ("file_id", None) | ("image_url" | "file_url" | "file_data", Some("http" | "https")) => {
                let fits = text.len() <= MAX_URL_BYTES;
                fits.then(|| Self::Reference(text.trim().to_owned())).ok_or_else(|| invalid("may have 16 KiB at most"))
            }
            ("file_id", _) => Err(invalid("must be an id from /v1/files")),
            _ if text.contains(':') || name == "file_url" => Err(invalid("must be an HTTP, HTTPS or data URL")),
            _ => Ok(Self::Data(forgiving_base64::decode_to_vec(text.as_bytes()).map_err(not_base64)?, None)),
        }
    }
}

fn image(source: Source, at: Place) -> Result<Part, Failure> {
    let (bytes, subtype) = match source {
        Source::Reference(source) => return Ok(Part::Reference { source, name: None, is_image: true }),
        Source::Data(bytes, subtype) => (bytes, subtype),
    };
    match (image_type(&bytes), subtype.as_deref()) {
        (Some(media_type), _) => Ok(Part::Image { media_type: media_type.into(), data: BASE64_STANDARD.encode(bytes) }),
        (None, None | Some("png" | "jpeg" | "jpg" | "webp" | "gif")) => {
            Err(Failure::invalid(at("image_url"), "The image's data is not that of a PNG, JPEG, WebP or GIF."))
        }
        // No model takes an SVG or a HEIC as an image, but an agent can convert it.
        (None, Some(subtype)) => Ok(file_part(format!("image.{:.16}", subtype.trim_end_matches("+xml")), &bytes)),
    }
}

fn file(name: Option<String>, source: Source, at: Place) -> Result<Part, Failure> {
    let name = name.filter(|name| !name.is_empty());
    if name.as_ref().is_some_and(|name| name.len() > MAX_NAME_BYTES) {
        let message = format!("A file's name may have at most {MAX_NAME_BYTES} bytes.");
        return Err(Failure::invalid(at("filename"), message));
    }
    Ok(match source {
        Source::Reference(source) => Part::Reference { source, name, is_image: false },
        Source::Data(bytes, _) => file_part(name.unwrap_or_default(), &bytes),
    })
}
